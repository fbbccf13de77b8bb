#pragma once

#include <sys/types.h>

#include <array>
#include <memory>

#include "base/process.h"
#include "base/result.h"
#include "base/unique_fd.h"
#include "wire/command_messages.h"

namespace hermitfs {

// A command's process, as the leader of a session of its own. Until release(), the kernel kills its
// whole process group when this object goes or the agent dies, however it dies.
class CommandProcess {
 public:
  struct Place {
    int folder = -1;
    std::string folder_path;  // for $PWD
    mode_t umask = 0;
  };

  // The agent's ends, non-blocking. A terminal is both `input` and the first of `outputs`.
  struct Streams {
    UniqueFd input;
    std::array<UniqueFd, 2> outputs;  // by OutputStream
  };

  // ENOENT if there is no such program.
  static Result<std::unique_ptr<CommandProcess>> start(const CommandSpec& spec, const Place& place,
                                                       Streams& streams);

  // Hangs up once the process has exited.
  int exit_fd() const { return exit_.get(); }
  void signal_group(int number) const;
  // After the exit: returns the status, and lets what the command left in the background live on.
  int release();

 private:
  CommandProcess() = default;
  Status watch_for_exit();

  // It stays a zombie until release(), so its number cannot come to name another group.
  pid_t pid_ = 0;
  Pipe lifeline_;  // kills the group when the agent dies
  UniqueFd exit_;
};

Status set_terminal_size(int terminal, TerminalSize size);

}  // namespace hermitfs
