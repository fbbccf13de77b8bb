#pragma once

#include <optional>

#include "base/result.h"
#include "wire/command_messages.h"

namespace hermitfs {

// A command on a terminal that the provider made, for a sandbox whose policy keeps the agent from
// making one. Any thread may use it. Its destructor ends the command.
class Terminal {
 public:
  virtual ~Terminal() = default;

  // Keys in and screen out; a non-blocking socket.
  virtual int fd() const = 0;
  virtual void resize(TerminalSize size) = 0;
  // To the command's process group. It waits for the sandbox.
  virtual Status signal(int number) = 0;
  // Once fd() is at its end. Nothing if the connection ended before the command did.
  virtual std::optional<int> exit_status() const = 0;
};

}  // namespace hermitfs
