#pragma once

#include <algorithm>
#include <cstdint>

#include "sync/node.h"

namespace hermitfs::sync {

// How far the sandbox's clock is ahead of the host's. File times move by as much when they cross,
// so that `make` on either side can compare them with the times that its own clock gives.
class ClockSkew {
 public:
  // The skew lies between these bounds. The value nearest to the previous one is taken, so clocks
  // that agree are never found to differ, however slow the link.
  void measure(int64_t min_ns, int64_t max_ns) {
    skew_ns_ = std::max(min_ns, std::min(skew_ns_, max_ns));
    if (skew_ns_ > -kIgnoredNs && skew_ns_ < kIgnoredNs) skew_ns_ = 0;
  }

  int64_t translate(int64_t time_ns, Role to) const {
    int64_t moved = 0;
    const bool overflows = to == Role::kSandbox ? __builtin_add_overflow(time_ns, skew_ns_, &moved)
                                                : __builtin_sub_overflow(time_ns, skew_ns_, &moved);
    return overflows ? time_ns : moved;
  }

 private:
  static constexpr int64_t kIgnoredNs = 100'000'000;

  int64_t skew_ns_ = 0;
};

}  // namespace hermitfs::sync
