#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <functional>

#include "base/clock.h"
#include "base/mutex.h"

namespace hermitfs {

// Decides how libfuse's threads wait for the kernel's requests. Thread-safe.
//
// Ordinarily they all sleep in read(2), and the kernel wakes one for each request. Waking a thread
// on an idle core can cost several times what a cached answer does. So during a *streak* of quick
// requests from one caller, such as `find`, one thread serves them all and busy-polls briefly for
// the next. The others are parked, or the kernel would wake them all the same. One of those stands
// by, and takes over if a request turns out to be slow.
class RequestReaders {
 public:
  // Fewer would let callers that run side by side start streaks by chance.
  static constexpr int kStreakLength = 32;
  // A request that takes longer ends the streak. It is also how long the next one can be held up.
  static constexpr auto kSlowRequest = 1ms;
  static constexpr auto kPollTime = 200us;
  // If others have kept the core for longer than kSlowRequest, polling pauses for this long.
  static constexpr auto kPollPause = 2ms;

  explicit RequestReaders(TimeSource now = Clock::now) : now_(std::move(now)) {}

  // Returns when this thread is to read the next request. `served_since` is what its last took()
  // returned. `has_request` must not block.
  void await_turn(DueTime served_since, const std::function<bool()>& has_request);
  // After that read. `caller` is 0 for the kernel's own requests, and if the read has failed.
  Clock::time_point took(pid_t caller);

 private:
  bool is_streak() const REQUIRES(mutex_) { return streak_ == kStreakLength; }
  void park(Lock& lock) REQUIRES(mutex_);
  void poll(const std::function<bool()>& has_request);

  const TimeSource now_;
  Mutex mutex_;
  std::condition_variable parked_;
  int reading_ GUARDED_BY(mutex_) = 0;  // threads between await_turn() and took()
  pid_t caller_ GUARDED_BY(mutex_) = 0;
  int streak_ GUARDED_BY(mutex_) = 0;
  bool has_standby_ GUARDED_BY(mutex_) = false;
  // From then on, a parked thread takes over if none is reading.
  Clock::time_point takeover_ GUARDED_BY(mutex_);
  Clock::time_point next_poll_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs
