#pragma once

#include <functional>
#include <optional>
#include <string>

#include "wire/command_messages.h"

namespace hermitfs {

// The command that a supervisor looks after: its own child, or a process that it adopted. All of it
// runs on the loop's thread. Once it has a status, no call has any effect.
class SupervisedCommand {
 public:
  virtual ~SupervisedCommand() = default;

  // Set once it has exited, and all of its output was read.
  virtual std::optional<int> status() const = 0;
  virtual void signal(int number) = 0;
  // SIGTERM now, and SIGKILL after `time_to_clean_up`.
  virtual void terminate(Clock::duration time_to_clean_up) = 0;

  // These are for a child.

  // Empty `data` is the end. `on_taken` runs once all of it is written to the command.
  virtual void add_input(std::string /*data*/, std::function<void()> /*on_taken*/) {}
  // While its output is held, none is read, and so the command's writes come to wait.
  virtual void hold_output(bool /*held*/) {}
  virtual void close_output(OutputStream /*stream*/) {}
  virtual void resize(TerminalSize /*size*/) {}
  // Call it after a SIGCHLD.
  virtual void check_for_exit() {}
  // After the end: processes in the background keep its output open, and need a reader.
  virtual bool has_writers_left() const { return false; }

  // This is for an adopted process, whose exit only the host sees.
  virtual void note_exit() {}
};

}  // namespace hermitfs
