#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <utility>

namespace hermitfs {

using namespace std::chrono_literals;

// For deadlines and ages.
using Clock = std::chrono::steady_clock;

// Tells the time to a class whose tests must not sleep. The real one is Clock::now.
using TimeSource = std::function<Clock::time_point()>;

// When some work is due; empty for never.
using DueTime = std::optional<Clock::time_point>;

inline DueTime earlier_of(DueTime a, DueTime b) { return a && b ? std::min(a, b) : a ? a : b; }

// For poll(2): the milliseconds from now until `due`, rounded up, or -1 for never.
inline int poll_timeout(DueTime due) {
  if (!due) return -1;
  const auto wait = std::chrono::ceil<std::chrono::milliseconds>(*due - Clock::now());
  return static_cast<int>(std::clamp<int64_t>(wait.count(), 0, INT32_MAX));
}

// The pauses between attempts that keep failing: each is twice the last, up to `longest`.
class Backoff {
 public:
  Backoff(Clock::duration first, Clock::duration longest)
      : first_(first), longest_(longest), next_(first) {}

  Clock::duration next() { return std::exchange(next_, std::min(2 * next_, longest_)); }
  void reset() { next_ = first_; }

 private:
  Clock::duration first_;
  Clock::duration longest_;
  Clock::duration next_;
};

// Wall time, in the unit of file times.
inline int64_t wall_clock_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace hermitfs
