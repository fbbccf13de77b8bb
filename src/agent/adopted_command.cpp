#include "agent/adopted_command.h"

#include <csignal>
#include <set>

#include "wire/command_messages.h"

namespace hermitfs {

AdoptedCommand::AdoptedCommand(Agent& agent, uint64_t id, std::function<void()> on_finished)
    : agent_(agent), id_(id), on_finished_(std::move(on_finished)) {}

void AdoptedCommand::adopt(pid_t pid, Watchdog& watchdog) {
  const Status attached = attach_groups(pid, watchdog);
  if (attached) return;
  agent_.server().emit(msg::CommandEnded{id_, kCommandFailed, attached.error().message});
  agent_.loop().post(on_finished_);
}

// An interactive shell leaves the group that it was started in, for one with its own number.
Status AdoptedCommand::attach_groups(pid_t pid, Watchdog& watchdog) {
  const pid_t group = pid > 1 ? ::getpgid(pid) : -1;
  if (group < 2 || group == ::getpgrp())
    return Error{ESRCH, "the agent cannot see the process on the sandbox's terminal"};
  const std::set<pid_t> ids{group, pid};
  while (dead_man_switches_.size() < ids.size())
    dead_man_switches_.push_back(TRY(DeadManSwitch::open(watchdog)));
  for (const pid_t id : ids) {
    dead_man_switches_[groups_.size()].attach(id);
    groups_.emplace_back(id);
  }
  return {};
}

void AdoptedCommand::signal(int number) {
  for (const ForeignGroup& group : groups_) group.signal(number);
}

void AdoptedCommand::abandon() {
  abandoned_ = true;
  for (const int number : {SIGTERM, SIGHUP, SIGCONT}) signal(number);
  agent_.loop().after(kTimeToCleanUp, [weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->release();
  });
}

void AdoptedCommand::release() {
  if (groups_.empty()) return;
  if (abandoned_) signal(SIGKILL);
  groups_.clear();
  for (DeadManSwitch& dead_man_switch : dead_man_switches_) dead_man_switch.release();
  agent_.report_changes([self = shared_from_this()] {
    self->agent_.server().emit(msg::CommandEnded{self->id_});
    self->on_finished_();
  });
}

}  // namespace hermitfs
