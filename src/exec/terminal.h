#pragma once

#include <optional>
#include <string>

#include "base/result.h"
#include "wire/command_messages.h"

namespace hermitfs {

// A command on a terminal that the provider made, for a sandbox whose policy keeps the agent from
// making one. It waits for start(), so that a supervisor can adopt it first.
class Terminal {
 public:
  virtual ~Terminal() = default;

  // Of the process that will become the command.
  virtual int pid() const = 0;
  virtual Status start() = 0;

  // A non-blocking socket, to send keys to and to poll before read().
  virtual int fd() const = 0;
  // What has come for the screen, which may be empty. Nothing at the end.
  virtual std::optional<std::string> read() = 0;
  virtual void resize(TerminalSize size) = 0;
  // Once read() has given all that the command wrote. Its children may keep the terminal open.
  virtual std::optional<int> exit_status() const = 0;
  // False if its connection has gone silent. It waits for a round trip. Any thread.
  virtual bool answers() = 0;
};

}  // namespace hermitfs
