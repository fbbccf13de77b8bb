#pragma once

#include <string>
#include <vector>

#include "base/result.h"

namespace hermitfs {

struct AgentBinary {
  std::string cpu;  // as `uname -m` prints it
  std::string path;
};

// Those beside the running binary, or else in its installation's libexec/hermitfs. Having none is
// an error.
Result<std::vector<AgentBinary>> find_agent_binaries();

// The error for a sandbox whose CPU none of `agents` suits.
Error no_agent_for(const std::string& cpu, const std::vector<AgentBinary>& agents);

}  // namespace hermitfs
