#include "agent/adopted_command.h"

#include <csignal>

namespace hermitfs {

Result<std::unique_ptr<AdoptedCommand>> AdoptedCommand::adopt(EventLoop& loop, pid_t pid,
                                                              std::function<void()> on_end) {
  const pid_t group = pid > 1 ? ::getpgid(pid) : -1;
  if (group < 2 || group == ::getpgrp())
    return Error{ESRCH, "the agent cannot see the process on the sandbox's terminal"};
  std::unique_ptr<AdoptedCommand> command(new AdoptedCommand(loop, std::move(on_end)));
  command->groups_.emplace_back(group);
  // An interactive shell leaves the group that it was started in, for one with its own number.
  if (pid != group) command->groups_.emplace_back(pid);
  return command;
}

std::optional<int> AdoptedCommand::status() const {
  return groups_.empty() ? std::optional(0) : std::nullopt;
}

void AdoptedCommand::signal(int number) {
  for (const ForeignGroup& group : groups_) group.signal(number);
}

void AdoptedCommand::terminate(Clock::duration time_to_clean_up) {
  terminating_ = true;
  for (const int number : {SIGTERM, SIGHUP, SIGCONT}) signal(number);
  loop_.after(time_to_clean_up, [this] { note_exit(); });
}

void AdoptedCommand::note_exit() {
  if (terminating_) signal(SIGKILL);
  groups_.clear();
  on_end_();
}

}  // namespace hermitfs
