#pragma once

// Finding the agent's binaries on the host, and installing and starting one in a sandbox.

#include <string>
#include <vector>

#include "transport/shell_handshake.h"

namespace hermitfs {

struct AgentBinary {
  std::string cpu;  // as `uname -m` prints it
  std::string path;
};

// Those beside the running binary, or else in its installation's libexec/hermitfs. Having none is
// an error.
Result<std::vector<AgentBinary>> find_agent_binaries();

// Equal for two programs only if they would start the same agents.
Result<std::string> agents_fingerprint();

// The error for a sandbox whose CPU none of `agents` suits.
Error no_agent_for(const std::string& cpu, const std::vector<AgentBinary>& agents);

// Whether the home is the first place to try for the agent's folder, or the last.
enum class HomeIs { kPrivate, kAWorkspace };

// Turns kRemoteShell into the agent, which is uploaded first unless the sandbox has one with the
// right SHA-256. Its folder is outside `root`. The sandbox needs only sh, and coreutils or busybox.
Status start_agent(Channel& shell, const std::string& root, const Deadline& deadline,
                   HomeIs home = HomeIs::kPrivate);

}  // namespace hermitfs
