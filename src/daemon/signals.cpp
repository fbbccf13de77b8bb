#include "daemon/signals.h"

#include <poll.h>
#include <sys/signalfd.h>

#include <csignal>

#include "base/io.h"

namespace hermitfs {

Result<SignalQueue> SignalQueue::open(const std::vector<int>& numbers) {
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int number : numbers) ::sigaddset(&signals, number);
  if (struct sigaction hangup{};
      ::sigaction(SIGHUP, nullptr, &hangup) == 0 && hangup.sa_handler == SIG_IGN)
    ::sigdelset(&signals, SIGHUP);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return SignalQueue(TRY(own_fd(::signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd")));
}

bool SignalQueue::pending() const { return poll_fd(fd(), POLLIN); }

int SignalQueue::take() const {
  signalfd_siginfo info{};
  return ::read(fd(), &info, sizeof info) > 0 ? static_cast<int>(info.ssi_signo) : 0;
}

}  // namespace hermitfs
