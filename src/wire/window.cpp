#include "wire/window.h"

#include <algorithm>

namespace hermitfs {

Window::Share Window::take(size_t bytes, Clock::time_point now) {
  in_flight_ += bytes;
  return {bytes, delivered_, now};
}

void Window::give_back(const Share& share, Clock::time_point now, Clock::duration round_trip) {
  in_flight_ -= share.bytes;
  const Clock::duration elapsed = now - share.taken;
  if (elapsed <= round_trip) return;  // never sent
  delivered_ += share.bytes;

  // Below 5 ms, delays come from the scheduler and say nothing about the link's queue.
  const std::chrono::duration<double> latency = std::max<Clock::duration>(round_trip, 5ms);
  const double wanted = std::clamp<double>(
      2 * static_cast<double>(delivered_ - share.delivered_before) * (latency / elapsed), kMinSize,
      kMaxSize);
  const auto target = static_cast<size_t>(wanted);
  if (target > size_)
    size_ = target;
  else if (elapsed > 2.2 * latency)  // otherwise the sender was slow, not the link
    size_ -= (size_ - target) / 4;
}

}  // namespace hermitfs
