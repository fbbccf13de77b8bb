#include "wire/event_loop.h"

#include <poll.h>

#include <algorithm>
#include <vector>

namespace hermitfs {

void EventLoop::watch(int fd, short events, Callback ready) {
  watches_[fd] = {events, std::make_shared<Callback>(std::move(ready))};
}

void EventLoop::unwatch(int fd) { watches_.erase(fd); }

void EventLoop::after(Clock::duration delay, Callback callback) {
  const Lock lock(timers_mutex_);
  timers_.emplace(Clock::now() + delay, std::move(callback));
  wakeup_.notify();
}

void EventLoop::stop() {
  stopped_ = true;
  wakeup_.notify();
}

int EventLoop::run_timers() {
  const auto now = Clock::now();
  Lock lock(timers_mutex_);
  while (!timers_.empty() && timers_.begin()->first <= now) {
    Callback callback = std::move(timers_.extract(timers_.begin()).mapped());
    lock.unlock();
    std::exchange(callback, nullptr)();
    lock.lock();
  }
  if (timers_.empty()) return -1;
  const auto wait =
      std::chrono::ceil<std::chrono::milliseconds>(timers_.begin()->first - Clock::now());
  return static_cast<int>(std::clamp<int64_t>(wait.count(), 0, INT32_MAX));
}

void EventLoop::run() {
  std::vector<pollfd> polled;
  for (int timeout = run_timers(); !stopped_; timeout = run_timers()) {
    polled.assign({{wakeup_.fd(), POLLIN, 0}});
    for (const auto& [fd, watch] : watches_) polled.push_back({fd, watch.events, 0});
    if (::poll(polled.data(), polled.size(), timeout) <= 0) continue;
    if (polled.front().revents != 0) wakeup_.clear();
    for (const pollfd& one : polled) {
      const auto watch = watches_.find(one.fd);
      if (one.revents == 0 || watch == watches_.end()) continue;
      const auto ready = watch->second.ready;  // a copy, as it may unwatch itself
      (*ready)();
    }
  }
}

}  // namespace hermitfs
