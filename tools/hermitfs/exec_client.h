#pragma once

#include "wire/control_messages.h"

namespace hermitfs {

// Has the daemon run a command, with this process's streams, signals and, if `terminal` is set, its
// terminal. Returns the command's status.
Result<int> run_exec_client(ControlConnection& daemon, CommandSpec spec, bool terminal);

}  // namespace hermitfs
