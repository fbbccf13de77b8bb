#pragma once

// The daemon's half of `hermitfs exec`: it relays input, output and signals between the caller's
// control connection and a command in the sandbox. Both functions return the command's exit status.
// `connection` is the link's connection to start it on, and the link must be held meanwhile.

#include "exec/commands.h"
#include "exec/terminal.h"
#include "wire/control_messages.h"

namespace hermitfs {

// The agent starts the command, on pipes or on a terminal of its own.
Result<int> relay_command(Commands& commands, CommandSpec spec, uint64_t connection,
                          ControlConnection& caller);

// The command waits on a terminal that the provider made. The agent adopts it, so that it is
// signalled and cut off like the agent's own commands.
Result<int> relay_terminal(Commands& commands, Terminal& terminal, uint64_t connection,
                           ControlConnection& caller);

}  // namespace hermitfs
