#include "transport/agent_binaries.h"

#include <fmt/format.h>

#include <filesystem>

#include "base/process.h"
#include "base/text.h"

namespace hermitfs {

Result<std::vector<AgentBinary>> find_agent_binaries() {
  const std::filesystem::path beside = std::filesystem::path(TRY(own_path())).parent_path();
  const std::filesystem::path installed = beside.parent_path() / "libexec" / "hermitfs";
  std::vector<AgentBinary> agents;
  for (const std::string cpu : {"x86_64", "aarch64"}) {
    for (const std::filesystem::path& folder : {beside, installed}) {
      const std::filesystem::path path = folder / ("hermitfs-agent-" + cpu);
      if (::access(path.c_str(), R_OK) != 0) continue;
      agents.push_back({cpu, path});
      break;
    }
  }
  if (agents.empty())
    return Error{ENOENT, fmt::format("there is no hermitfs-agent in {} or {}; reinstall hermitfs",
                                     printable(beside.string()), printable(installed.string()))};
  return agents;
}

Error no_agent_for(const std::string& cpu, const std::vector<AgentBinary>& agents) {
  std::vector<std::string> carried;
  carried.reserve(agents.size());
  for (const AgentBinary& agent : agents) carried.push_back(agent.cpu);
  const bool buildable = cpu == "x86_64" || cpu == "aarch64";
  return {ENOEXEC,
          fmt::format("the sandbox's CPU is '{}', and this hermitfs has an agent only for {}; {}",
                      printable(cpu), fmt::join(carried, " and "),
                      buildable ? "rebuild it with that CPU's cross compiler installed"
                                : "use a machine with such a CPU")};
}

}  // namespace hermitfs
