#include "transport/bootstrap.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <ranges>

#include "base/crypto.h"
#include "base/io.h"
#include "base/mutex.h"
#include "base/process.h"
#include "base/text.h"

namespace hermitfs {
namespace {

constexpr size_t kUploadBlock = 64 << 10;
// The script asks for this much at a time, since OpenShell kills a command that leaves 4 MiB
// unread.
constexpr size_t kUploadPart = 3 << 20;
static_assert(kUploadPart % kUploadBlock == 0);
// One for each place that the script tries.
constexpr size_t kMaxUploads = 5;

// Follows lines that set $root, $home_turn, $cpu, $sum, $size and $step. It looks in every place
// before it installs in any, so that a reconnect finds the same state folder, and the journal in
// it.
constexpr std::string_view kStartScript = R"sh(
case $root in /*) ;; *) root=$HOME/$root ;; esac
cd -P -- "$root" 2>/dev/null && root=$PWD
tried=
each_place() {
  [ "$home_turn" = first ] && try "$1" "$HOME" .cache/hermitfs-agent
  own=hermitfs-agent-$(id -u)
  for base in "${TMPDIR:-/tmp}" /var/tmp "$XDG_RUNTIME_DIR" /dev/shm; do try "$1" "$base" "$own"; done
  [ "$home_turn" = last ] && try "$1" "$HOME" .cache/hermitfs-agent
}
try() {
  [ -n "$2" ] && cd -P -- "$2" 2>/dev/null || return
  dir=${PWD%/}/$3
  agent=$dir/agent-$sum
  case $dir/ in "$root"/*) ;; *) "$1" ;; esac
}
is_ours() { [ -d "$dir" ] && [ ! -L "$dir" ] && [ -O "$dir" ]; }
is_intact() { case $(sha256sum <"$1") in "$sum"*) ;; *) false ;; esac; }
start() {
  is_ours && [ -d "$dir/state" ] && [ -x "$agent" ] && is_intact "$agent" && exec "$agent" "$dir/state"
}
runs() { "$1" </dev/null >/dev/null 2>&1; [ $? -lt 126 ]; }
install() {
  tried="$tried $dir"
  (umask 077 && mkdir -p "$dir") 2>/dev/null && is_ours && chmod 700 "$dir" && mkdir -p "$dir/state" || return
  find "$dir" -maxdepth 1 -name 'part-*' -mmin +60 -exec rm -f {} \; 2>/dev/null
  part=$(mktemp "$dir/part-XXXXXX") || return
  left=$size
  while [ "$left" -gt 0 ]; do
    say "send $cpu"
    head -c "$((left < step ? left : step))" | { cat >>"$part" || cat >/dev/null; }
    left=$((left - step))
  done
  is_intact "$part" && chmod 700 "$part" && runs "$part" && mv -f "$part" "$agent" && start
  rm -f "$part"
}
[ ! -t 0 ] || { say terminal; exit; }
command -v sha256sum >/dev/null || { say "lacks sha256sum"; exit; }
each_place start
each_place install
say "nowhere$tried"
)sh";

// An agent's binary. It is read piece by piece and not kept, so that an idle mount stays small.
struct AgentFile {
  UniqueFd fd;
  size_t size = 0;
  std::string sum;

  static Result<AgentFile> open(const std::string& path) {
    AgentFile file{TRY(own_fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC), path))};
    file.size = ::lseek(file.fd.get(), 0, SEEK_END);
    void* bytes = ::mmap(nullptr, file.size, PROT_READ, MAP_PRIVATE, file.fd.get(), 0);
    if (bytes == MAP_FAILED) return os_error(path);
    file.sum = sha256_hex({static_cast<const char*>(bytes), file.size});
    ::munmap(bytes, file.size);
    return file;
  }

  size_t parts() const { return (size + kUploadPart - 1) / kUploadPart; }

  Status upload(ShellHandshake& handshake, size_t part) const {
    const size_t start = part * kUploadPart;
    for (size_t offset = start; offset < std::min(size, start + kUploadPart);
         offset += kUploadBlock)
      TRY(handshake.send(TRY(read_at(fd.get(), offset, kUploadBlock))));
    return {};
  }
};

// Opened once, so that a mount that outlives an upgrade goes on with the agent that it knows.
Result<const AgentFile*> file_of(const AgentBinary& agent) {
  static Mutex mutex;
  static std::map<std::string, AgentFile> by_cpu;
  const Lock lock(mutex);
  if (!by_cpu.contains(agent.cpu)) by_cpu.emplace(agent.cpu, TRY(AgentFile::open(agent.path)));
  return &by_cpu.at(agent.cpu);
}

Result<std::string> start_script(const std::string& root, HomeIs home,
                                 const std::vector<AgentBinary>& agents) {
  std::string script =
      fmt::format("root={} home_turn={} step={}\ncpu=$(uname -m)\ncase $cpu in\n",
                  shell_quote(root), home == HomeIs::kPrivate ? "first" : "last", kUploadPart);
  for (const AgentBinary& agent : agents) {
    const AgentFile* file = TRY(file_of(agent));
    script += fmt::format("{}) sum={} size={} ;;\n", agent.cpu, file->sum, file->size);
  }
  return script + "*) say \"cpu $cpu\"; exit ;;\nesac" + std::string(kStartScript);
}

Error explain_refusal(const ScriptMessage& message, const std::vector<AgentBinary>& agents) {
  const std::string detail = printable(message.detail);
  if (message.verb == "cpu") return no_agent_for(message.detail, agents);
  if (message.verb == "terminal")  // it would garble the upload, and run parts of it as commands
    return {ENOEXEC,
            "the sandbox's shell is on a terminal; leave out the flag that asks for one (-t)"};
  if (message.verb == "lacks")
    return {ENOEXEC, fmt::format("the sandbox has no {}; install coreutils or busybox", detail)};
  if (message.verb == "nowhere")
    return {ENOEXEC,
            fmt::format("there is nowhere to run the agent in the sandbox (tried: {}). It needs a "
                        "writable folder outside the workspace that has room and is not mounted "
                        "noexec; set TMPDIR there to name one",
                        detail.empty() ? "no folder" : detail)};
  return {EPROTO, "the sandbox answered the agent's start with nonsense"};
}

}  // namespace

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

Result<std::string> agents_fingerprint() {
  const std::vector<AgentBinary> agents = TRY(find_agent_binaries());
  std::string sums;
  for (const AgentBinary& agent : agents) sums += TRY(file_of(agent))->sum;
  return sums;
}

Error no_agent_for(const std::string& cpu, const std::vector<AgentBinary>& agents) {
  const auto carried = std::views::transform(agents, &AgentBinary::cpu);
  const bool buildable = cpu == "x86_64" || cpu == "aarch64";
  return {ENOEXEC,
          fmt::format("the sandbox's CPU is '{}', and this hermitfs has an agent only for {}; {}",
                      printable(cpu), fmt::join(carried, " and "),
                      buildable ? "rebuild it with that CPU's cross compiler installed"
                                : "use a machine with such a CPU")};
}

Status start_agent(Channel& shell, const std::string& root, const Deadline& deadline, HomeIs home) {
  const std::vector<AgentBinary> agents = TRY(find_agent_binaries());
  ShellHandshake handshake(shell, deadline);
  TRY(handshake.send_script(TRY(start_script(root, home, agents))));
  for (size_t asked = 0;; ++asked) {
    const ScriptMessage message = TRY(handshake.next_message());
    if (message.verb == "agent") return {};
    const auto wanted = std::ranges::find(agents, message.detail, &AgentBinary::cpu);
    if (message.verb != "send" || wanted == agents.end()) return explain_refusal(message, agents);
    const AgentFile* file = TRY(file_of(*wanted));
    if (asked >= kMaxUploads * file->parts()) return explain_refusal(message, agents);
    TRY(file->upload(handshake, asked % file->parts()));
  }
}

}  // namespace hermitfs
