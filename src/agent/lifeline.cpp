#include "agent/lifeline.h"

#include <fcntl.h>
#include <poll.h>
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

// It has a session and a name of its own, so what is aimed at the agent does not hit it too.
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
  for (const pid_t group : groups_) tell(group);
  return {};
}

void Watchdog::replace_if_dead() {
  if (pollfd reader{input_.get(), 0, 0}; ::poll(&reader, 1, 0) <= 0) return;
  loop_.unwatch(input_.get());
  input_ = {};
  process_.reset();
  // After a pause, in case it dies at once. If it cannot start, the next command says why.
  loop_.after(100ms, [this] {
    if (!groups_.empty()) (void)start();
  });
}

void Watchdog::tell(pid_t group) const {
  [[maybe_unused]] const ssize_t written = ::write(input_.get(), &group, sizeof group);
}

void Watchdog::add(pid_t group) {
  groups_.insert(group);
  tell(group);
}

void Watchdog::remove(pid_t group) {
  groups_.erase(group);
  tell(-group);
}

Result<Lifeline> Lifeline::open(Watchdog& watchdog) {
  Lifeline lifeline;
  lifeline.pipe_ = TRY(Pipe::open());
  const int end = lifeline.pipe_.read.get();
  if (::fcntl(end, F_SETOWN, 0) == 0 && ::fcntl(end, F_SETSIG, 0) == 0) return lifeline;
  TRY(watchdog.start());
  lifeline.watchdog_ = &watchdog;
  lifeline.pipe_ = {};
  return lifeline;
}

void Lifeline::attach_in_child(pid_t group) const {
  if (watchdog_ != nullptr)
    watchdog_->tell(group);
  else
    pipe_.signal_on_close(-group, SIGKILL);
}

void Lifeline::attach(pid_t group) {
  group_ = group;
  if (watchdog_ != nullptr)
    watchdog_->add(group);
  else
    pipe_.signal_on_close(-group, SIGKILL);
}

void Lifeline::release() {
  if (watchdog_ != nullptr)
    watchdog_->remove(group_);
  else
    pipe_.disarm();
}

}  // namespace hermitfs
