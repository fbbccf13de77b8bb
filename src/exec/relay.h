#pragma once

// The daemon's half of `exec` and `attach`: it relays input, output and signals between the
// caller's control connection and a command in the sandbox.

#include <functional>
#include <thread>

#include "exec/commands.h"
#include "exec/terminal.h"
#include "wire/control_messages.h"

namespace hermitfs {

// For a command on pipes, or on a terminal that its supervisor made.
class CommandRelay {
 public:
  // Passes on the caller's requests until it leaves or this is destroyed, and then runs `on_done`.
  CommandRelay(RemoteCommand& command, ControlConnection& caller, std::function<void()> on_done);

  // Passes on the command's events, and returns its exit status. After kCommandNeverArrived it may
  // be called again.
  Result<int> run();

 private:
  RemoteCommand& command_;
  ControlConnection& caller_;
  std::jthread requests_;
};

// For a command that waits on a terminal that the provider made. A supervisor adopts it on
// `connection`, so that it is signalled and ended like any other. Returns its exit status.
Result<int> relay_terminal(Commands& commands, Terminal& terminal, uint64_t connection,
                           Clock::duration grace, ControlConnection& caller);

}  // namespace hermitfs
