#include "daemon/signals.h"

#include <poll.h>

#include <csignal>

#include "base/io.h"
#include "base/process.h"

namespace hermitfs {

Result<SignalQueue> SignalQueue::open(const std::vector<int>& numbers) {
  std::vector<int> wanted = numbers;
  if (struct sigaction hangup{};
      ::sigaction(SIGHUP, nullptr, &hangup) == 0 && hangup.sa_handler == SIG_IGN)
    std::erase(wanted, SIGHUP);
  return SignalQueue(TRY(open_signal_fd(wanted)));
}

bool SignalQueue::pending() const { return poll_fd(fd(), POLLIN); }

int SignalQueue::take() const { return take_signal(fd()); }

}  // namespace hermitfs
