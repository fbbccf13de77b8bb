#include "agent/dead_man_switch.h"

#include <fcntl.h>
#include <sys/prctl.h>

#include <csignal>
#include <map>

#include "agent/process_group.h"
#include "base/io.h"

namespace hermitfs {

void run_watchdog() {
  ::prctl(PR_SET_NAME, "hermitfs-watch");
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGTERM}) std::signal(number, SIG_IGN);
  std::map<pid_t, ForeignGroup> groups;
  for (pid_t group = 0; TEMP_FAILURE_RETRY(::read(STDIN_FILENO, &group, sizeof group)) > 0;) {
    if (group > 0)
      groups.try_emplace(group, group);
    else
      groups.erase(-group);
  }
  for (const auto& [id, group] : groups) group.signal(SIGKILL);
  ::_exit(0);
}

// The watchdog has its own session and name, so that signals meant for the agent miss it.
Status Watchdog::start() {
  if (input_) return {};
  Pipe ends = TRY(Pipe::open());
  Result<Process> started = Process::start(
      {.argv = {"/proc/self/exe", kWatchdogFlag}, .folder = "/"}, {ends.read.get(), -1, -1});
  if (!started) return Error{EIO, "no watchdog in the sandbox: " + started.error().message};
  process_.emplace(std::move(*started));
  input_ = std::move(ends.write);
  // A watchdog that someone stopped must not stop the agent too.
  set_nonblocking(input_.get());
  loop_.watch(input_.get(), 0, [this] { replace_if_dead(); });
  for (const pid_t group : groups_) send(group);
  return {};
}

void Watchdog::replace_if_dead() {
  if (!poll_fd(input_.get(), 0)) return;
  loop_.unwatch(input_.get());
  input_ = {};
  process_.reset();
  // After a pause, in case it dies at once. If it cannot start, the next command says why.
  loop_.after(100ms, [this] {
    if (!groups_.empty()) (void)start();
  });
}

void Watchdog::send(pid_t group) const {
  [[maybe_unused]] const ssize_t written = ::write(input_.get(), &group, sizeof group);
}

void Watchdog::add(pid_t group) {
  groups_.insert(group);
  send(group);
}

void Watchdog::remove(pid_t group) {
  groups_.erase(group);
  send(-group);
}

Result<DeadManSwitch> DeadManSwitch::open(Watchdog& watchdog) {
  DeadManSwitch dead_man_switch;
  dead_man_switch.pipe_ = TRY(Pipe::open());
  const int end = dead_man_switch.pipe_.read.get();
  if (::fcntl(end, F_SETOWN, 0) == 0 && ::fcntl(end, F_SETSIG, 0) == 0) return dead_man_switch;
  TRY(watchdog.start());
  dead_man_switch.watchdog_ = &watchdog;
  dead_man_switch.pipe_ = {};
  return dead_man_switch;
}

void DeadManSwitch::attach_in_child(pid_t group) const {
  if (watchdog_ != nullptr)
    watchdog_->send(group);
  else
    pipe_.signal_on_close(-group, SIGKILL);
}

void DeadManSwitch::attach(pid_t group) {
  group_ = group;
  if (watchdog_ != nullptr)
    watchdog_->add(group);
  else
    pipe_.signal_on_close(-group, SIGKILL);
}

void DeadManSwitch::release() {
  if (watchdog_ != nullptr)
    watchdog_->remove(group_);
  else
    pipe_.disarm();
}

}  // namespace hermitfs
