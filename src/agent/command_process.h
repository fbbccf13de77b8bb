#pragma once

#include <sys/types.h>

#include <array>
#include <memory>

#include "base/process.h"
#include "base/result.h"
#include "base/unique_fd.h"
#include "wire/command_messages.h"

namespace hermitfs {

// The name by which a command runs the agent's own program, wherever that is installed.
inline constexpr std::string_view kAgentCommand = "hermitfs-agent";

// A command's process, as the leader of a session of its own. Until release(), its whole process
// group is killed if the supervisor dies. Where a policy denies that, only the leader is.
class CommandProcess {
 public:
  struct WorkingContext {
    int folder = -1;
    std::string folder_path;  // for $PWD
  };

  // The supervisor's ends, non-blocking. A terminal is both `input` and the first of `outputs`.
  struct Streams {
    UniqueFd input;
    std::array<UniqueFd, 2> outputs;  // by OutputStream
  };

  // ENOENT if there is no such program. The program kAgentCommand is the agent's own.
  static Result<std::unique_ptr<CommandProcess>> start(const CommandSpec& spec,
                                                       const WorkingContext& context,
                                                       Streams& streams);

  bool has_exited() const;
  bool group_lives() const;
  void signal_group(int number) const;
  // After the exit: returns the status, and lets what the command left in the background live on.
  int release();

 private:
  CommandProcess() = default;

  // It stays a zombie until release(), so its number cannot come to name another group.
  pid_t pid_ = 0;
  Pipe lifeline_;
};

Status set_terminal_size(int terminal, TerminalSize size);

}  // namespace hermitfs
