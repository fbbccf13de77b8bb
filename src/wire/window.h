#pragma once

#include <cstddef>
#include <cstdint>

#include "base/clock.h"

namespace hermitfs {

// Limits the bulk data in flight. It aims at twice the bandwidth-delay product of the link:
// enough to fill it, while a small request queues for at most one round trip more.
class Window {
 public:
  static constexpr size_t kMinSize = 256 << 10;
  // OpenShell kills a command that leaves 4 MiB of input unread.
  static constexpr size_t kMaxSize = 3584 << 10;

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
  size_t size_ = 4 * kMinSize;
  size_t in_flight_ = 0;
  uint64_t delivered_ = 0;
};

}  // namespace hermitfs
