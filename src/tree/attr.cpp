#include "tree/attr.h"

#include <algorithm>

namespace hermitfs {
namespace {
constexpr int64_t kSecondNs = 1'000'000'000;
}

bool Stamp::is_settled(int64_t now_ns) const {
  // The kernel's clock for file times ticks every 10 ms at worst; some filesystems keep seconds.
  const int64_t tick_ns = ctime_ns % kSecondNs == 0 ? 2 * kSecondNs : kSecondNs / 50;
  return ctime_ns < now_ns - tick_ns;
}

int64_t to_ns(int64_t seconds, int64_t nanoseconds) {
  constexpr int64_t kLimit = INT64_MAX / kSecondNs - 1;
  return std::clamp(seconds, -kLimit, kLimit) * kSecondNs + nanoseconds;
}

timespec to_timespec(int64_t ns) {
  const int64_t rest = ns % kSecondNs;
  return rest < 0 ? timespec{ns / kSecondNs - 1, rest + kSecondNs} : timespec{ns / kSecondNs, rest};
}

}  // namespace hermitfs

// Files that were made together have neighbouring inode numbers, and are looked up together. They
// get neighbouring buckets, which spares a walk most of its misses in the processor's cache. The
// coarse birth time spreads the many uses of one inode number. There is no secret key: an agent
// that picks colliding ids slows only its own mount, as it can by not answering.
size_t std::hash<hermitfs::FileId>::operator()(const hermitfs::FileId& id) const noexcept {
  constexpr uint64_t kSpread = 0x9e3779b97f4a7c15;
  const uint64_t birth_tick = static_cast<uint64_t>(id.birth_ns) >> 24;  // of 17 ms
  return id.inode + (birth_tick + id.device * kSpread) * kSpread;
}
