#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <stop_token>

#include "base/clock.h"
#include "base/result.h"

namespace hermitfs {

// Cancellation for the current thread: while a scope exists, the thread's long waits fail with
// EINTR once `is_cancelled` returns true. Scopes nest, and any one of them can cancel.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<bool()> is_cancelled);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

  static bool interrupted();
  // EINTR if interrupted(), or if `stop` was requested.
  static Status check(const std::stop_token& stop = {});

 private:
  std::function<bool()> is_cancelled_;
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
