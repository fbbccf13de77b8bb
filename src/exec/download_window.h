#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/mutex.h"
#include "wire/link.h"

namespace hermitfs {

// How much forwarded data may be on its way to the host. For any thread.
//
// The link's own window keeps the link full even when its delay varies, but queues up to a round
// trip of data in front of a file call. So while file calls are being made, a tighter one applies.
class DownloadWindow {
 public:
  size_t size(size_t link_window, const LinkStatus& link, Clock::time_point now) {
    const Lock lock(mutex_);
    if (std::exchange(waits_seen_, link.round_trips) != link.round_trips)
      yield_until_ = now + kYieldTime;
    return std::min({link_window, kMaxSize, now < yield_until_ ? tight_.size() : kMaxSize});
  }

  // A grant of credit and its reply measure the link.
  Window::Share granted(size_t bytes, Clock::time_point now) {
    const Lock lock(mutex_);
    return tight_.take(bytes, now);
  }
  void answered(const Window::Share& share, const LinkStatus& link, Clock::time_point now) {
    const Lock lock(mutex_);
    // A Window aims at twice the round trip that it is told, so this queues a fifth of one.
    tight_.give_back(share, now, link.round_trip_time * 3 / 5);
  }

 private:
  // ssh has no more than 2 MiB in transit, so more would only wait in front of it.
  static constexpr size_t kMaxSize = (2 << 20) + kPieceSize;
  static constexpr auto kYieldTime = 2s;

  Mutex mutex_;
  Window tight_ GUARDED_BY(mutex_);
  uint64_t waits_seen_ GUARDED_BY(mutex_) = 0;
  Clock::time_point yield_until_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs
