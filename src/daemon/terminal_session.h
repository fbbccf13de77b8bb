#pragma once

#include "daemon/control.h"
#include "exec/commands.h"
#include "sandbox/sandbox.h"

namespace hermitfs {

// Runs a command on a terminal that the provider makes, between two barriers, and returns its exit
// status. The agent adopts it, so it is signalled and cut off as the agent's own commands are.
Result<int> run_on_lent_terminal(Sandbox& sandbox, Commands& commands, uint64_t connection,
                                 const CommandSpec& spec, ControlConnection& caller);

}  // namespace hermitfs
