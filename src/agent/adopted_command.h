#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "agent/agent.h"
#include "agent/dead_man_switch.h"
#include "agent/process_group.h"

namespace hermitfs {

// A command that the provider runs on a terminal of its own making. The agent only signals it, and
// ends it when it would end one of its own. All of it runs on the loop's thread.
class AdoptedCommand : public std::enable_shared_from_this<AdoptedCommand> {
 public:
  // `on_finished` runs once the host has been told of the command's end.
  AdoptedCommand(Agent& agent, uint64_t id, std::function<void()> on_finished);

  // After a failure the host has been told that the command ended.
  void adopt(pid_t pid, Watchdog& watchdog);
  void signal(int number);
  void abandon();
  void release();

 private:
  Status attach_groups(pid_t pid, Watchdog& watchdog);

  Agent& agent_;
  const uint64_t id_;
  std::function<void()> on_finished_;
  std::vector<ForeignGroup> groups_;  // empty after the end
  std::vector<DeadManSwitch> dead_man_switches_;
  bool abandoned_ = false;
};

}  // namespace hermitfs
