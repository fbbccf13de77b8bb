#pragma once

#include <string>

namespace hermitfs {

// The first process of a local sandbox. It starts an agent for each connection, so that commands
// outlive an agent. It ends, and the sandbox with it, once no mount and no job needs it. `agent` is
// the path of this program. Returns the exit status.
int run_sandbox_init(std::string agent, std::string state_folder);

}  // namespace hermitfs
