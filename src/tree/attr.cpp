#include "tree/attr.h"

#include <algorithm>

#include "base/digest.h"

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

size_t std::hash<hermitfs::FileId>::operator()(const hermitfs::FileId& id) const noexcept {
  return hermitfs::Digest::of({reinterpret_cast<const char*>(&id), sizeof id}).low;
}
