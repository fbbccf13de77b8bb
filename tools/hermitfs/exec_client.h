#pragma once

#include "wire/control_messages.h"

namespace hermitfs {

// Has the daemon run a command, with this process's streams, signals and, if `terminal` is set, its
// terminal. Returns the command's status.
Result<int> run_exec_client(ControlConnection& daemon, ctl::Exec request, bool terminal);

// Likewise for a job that exists. Only one on a terminal takes input. A signal, or Ctrl-\ on that
// terminal, ends this process and leaves the job running.
Result<int> run_attach_client(ControlConnection& daemon, const JobInfo& job);

// The usual size, if no standard stream is a terminal.
TerminalSize own_terminal_size();

}  // namespace hermitfs
