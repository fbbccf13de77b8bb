#pragma once

#include <algorithm>
#include <cstdint>

#include "base/clock.h"

namespace hermitfs {

// Notices when many changes in a row have each waited for the sandbox, which write-behind would
// spare them. Not thread-safe.
class SlowBursts {
 public:
  void add(Clock::time_point now, Clock::duration round_trip) {
    if (now - last_ > kPause) count_ = 0;
    last_ = now;
    if (++count_ >= kFewest && count_ * round_trip >= kSlow) longest_ = std::max(longest_, count_);
  }
  // The number of changes in the longest slow burst, or 0.
  int64_t longest() const { return longest_; }

 private:
  static constexpr auto kPause = 5s;
  static constexpr auto kSlow = 1s;
  static constexpr int64_t kFewest = 20;

  Clock::time_point last_;
  int64_t count_ = 0;
  int64_t longest_ = 0;
};

}  // namespace hermitfs
