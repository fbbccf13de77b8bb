#include "overlay/recent_removals.h"

namespace hermitfs::overlay {

void RecentRemovals::add(const RelPath& path) {
  const Lock lock(mutex_);
  const RelPath top = paths_.size() < kMaxPaths ? path : RelPath();
  for (auto at = paths_.lower_bound(top); at != paths_.end() && top.contains(at->first);)
    at = paths_.erase(at);
  paths_[top] = ++count_;
}

bool RecentRemovals::touch(const RelPath& path) const {
  const Lock lock(mutex_);
  if (const auto next = paths_.lower_bound(path);
      next != paths_.end() && path.contains(next->first))
    return true;
  for (RelPath above = path; !paths_.empty() && !above.is_root();) {
    above = above.parent();
    if (paths_.contains(above)) return true;
  }
  return false;
}

uint64_t RecentRemovals::mark() const {
  const Lock lock(mutex_);
  return count_;
}

void RecentRemovals::forget(uint64_t mark) {
  const Lock lock(mutex_);
  std::erase_if(paths_, [&](const auto& entry) { return entry.second <= mark; });
}

}  // namespace hermitfs::overlay
