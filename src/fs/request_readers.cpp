#include "fs/request_readers.h"

#include <thread>
#include <utility>

namespace hermitfs {

void RequestReaders::await_turn(DueTime served_since, const std::function<bool()>& has_request) {
  Lock lock(mutex_);
  if (served_since && now_() - *served_since > kSlowRequest) streak_ = 0;
  if (is_streak() && reading_ > 0) park(lock);
  if (++reading_ > 1 || !is_streak() || now_() < next_poll_) return;
  lock.unlock();
  poll(has_request);
}

// At the mount's end libfuse cancels its threads. Some C++ libraries allow that only in a timed
// wait.
void RequestReaders::park(Lock& lock) {
  for (;;) {
    const Clock::duration left = takeover_ - now_();
    if (left <= 0s && reading_ == 0) return;
    if (left <= 0s || has_standby_) {
      parked_.wait_for(lock, 1h);
    } else {
      has_standby_ = true;
      parked_.wait_for(lock, left);
      has_standby_ = false;
    }
  }
}

// It yields, so that the caller and anything else with work to do can have this core.
void RequestReaders::poll(const std::function<bool()>& has_request) {
  const Clock::time_point start = now_();
  while (!has_request() && now_() - start < kPollTime) std::this_thread::yield();
  const Clock::time_point end = now_();
  const Lock lock(mutex_);
  if (end - start > kSlowRequest) next_poll_ = end + kPollPause;
}

Clock::time_point RequestReaders::took(pid_t caller) {
  const Clock::time_point now = now_();
  const Lock lock(mutex_);
  if (caller != 0 && std::exchange(caller_, caller) != caller) streak_ = 0;
  if (caller != 0 && !is_streak()) ++streak_;
  takeover_ = is_streak() ? now + kSlowRequest : now;
  if (--reading_ == 0 && !(is_streak() && has_standby_)) parked_.notify_one();
  return now;
}

}  // namespace hermitfs
