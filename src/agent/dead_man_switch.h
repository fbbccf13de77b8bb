#pragma once

// Kills the commands when the agent dies, even by SIGKILL.

#include <optional>
#include <set>

#include "base/process.h"
#include "wire/event_loop.h"

namespace hermitfs {

// The argument with which the agent's program runs run_watchdog().
inline constexpr const char* kWatchdogFlag = "--watchdog";

// Reads process groups from stdin, and at end of file kills those that were not removed.
[[noreturn]] void run_watchdog();

// The agent's handle on a process that outlives it, to kill its commands. It is started only where
// the kernel may not be asked to do that, as on OpenShell. For the loop's thread.
class Watchdog {
 public:
  explicit Watchdog(EventLoop& loop) : loop_(loop) {}

  // Does nothing while it runs. One that is killed is started again.
  Status start();
  // Safe after fork(). A negative number removes that group.
  void send(pid_t group) const;
  // As send(), and remembered for a watchdog that is started again.
  void add(pid_t group);
  void remove(pid_t group);

 private:
  void replace_if_dead();

  EventLoop& loop_;
  std::set<pid_t> groups_;
  std::optional<Process> process_;
  UniqueFd input_;  // closed first, so that the process does its work and ends
};

// Has one process group killed when the agent ends, unless release() comes first.
class DeadManSwitch {
 public:
  static Result<DeadManSwitch> open(Watchdog& watchdog);

  // For a forked child to name its own group before it runs anything. It does not allocate.
  void attach_in_child(pid_t group) const;
  // The agent calls this too, whether or not the child did.
  void attach(pid_t group);
  void release();

 private:
  DeadManSwitch() = default;

  Watchdog* watchdog_ = nullptr;  // null where the pipe does the work
  Pipe pipe_;
  pid_t group_ = 0;
};

}  // namespace hermitfs
