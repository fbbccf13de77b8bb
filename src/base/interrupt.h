#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <stop_token>

#include "base/clock.h"
#include "base/result.h"

namespace hermitfs {

// While one lives, its thread's waits for the sandbox end early once `given_up` returns true.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<bool()> given_up);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

  static bool interrupted();
  // EINTR if so, or if `stop` was requested.
  static Status check(const std::stop_token& stop = {});

 private:
  std::function<bool()> given_up_;
  const InterruptScope* outer_;
};

// Waits until `ready`; EINTR if the thread is interrupted first.
template <class Predicate>
Status wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                  Predicate ready) {
  while (!changed.wait_for(lock, 100ms, ready)) TRY(InterruptScope::check());
  return {};
}

}  // namespace hermitfs
