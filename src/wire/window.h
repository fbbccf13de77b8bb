#pragma once

#include <cstddef>
#include <cstdint>

#include "base/clock.h"

namespace hermitfs {

// How much bulk data may be under way. It aims at twice what the link carries in one round trip:
// enough to fill it, while a small request queues for at most one round trip more.
class Window {
 public:
  static constexpr size_t kSmallest = 256 << 10;
  // OpenShell kills a command that leaves 4 MiB of input unread.
  static constexpr size_t kLargest = 3584 << 10;

  struct Share {
    size_t bytes = 0;
    uint64_t delivered_before = 0;
    Clock::time_point taken;
  };

  size_t size() const { return size_; }
  // Any one piece fits an empty window.
  bool fits(size_t bytes) const { return in_flight_ == 0 || in_flight_ + bytes <= size_; }
  Share take(size_t bytes, Clock::time_point now);
  // `round_trip` is the shortest seen on this connection.
  void give_back(const Share& share, Clock::time_point now, Clock::duration round_trip);

 private:
  size_t size_ = 4 * kSmallest;
  size_t in_flight_ = 0;
  uint64_t delivered_ = 0;
};

}  // namespace hermitfs
