#pragma once

#include <algorithm>
#include <cstdint>

#include "sync/node.h"

namespace hermitfs::sync {

// How far the sandbox's clock is ahead of the host's. File times move by as much when they cross,
// so that `make` on either side can compare them with the times that its own clock gives.
class ClockGap {
 public:
  // The gap is known to lie between these. Of all that it could be, the value nearest to the last
  // is taken: so clocks that agree are never found to differ, however slow the link.
  void measure(int64_t least_ns, int64_t most_ns) {
    gap_ns_ = std::max(least_ns, std::min(gap_ns_, most_ns));
    if (gap_ns_ > -kIgnoredNs && gap_ns_ < kIgnoredNs) gap_ns_ = 0;
  }

  int64_t translate(int64_t time_ns, Role to) const {
    int64_t moved = 0;
    const bool overflows = to == Role::kSandbox ? __builtin_add_overflow(time_ns, gap_ns_, &moved)
                                                : __builtin_sub_overflow(time_ns, gap_ns_, &moved);
    return overflows ? time_ns : moved;
  }

 private:
  static constexpr int64_t kIgnoredNs = 100'000'000;

  int64_t gap_ns_ = 0;
};

}  // namespace hermitfs::sync
