#pragma once

#include <cstdint>
#include <map>

#include "base/mutex.h"
#include "base/rel_path.h"

namespace hermitfs::overlay {

// The paths that have left one side through the mount since it last waited for sync, which may not
// have dealt with them yet. It errs towards too many. Thread-safe.
class RecentRemovals {
 public:
  static constexpr size_t kMaxPaths = 4096;  // past this, the whole workspace counts as removed

  void add(const RelPath& path);
  // Whether one of them is `path`, a folder above it, or lies within it.
  bool touch(const RelPath& path) const;

  // Take a mark before waiting for sync, and give it to forget() after.
  uint64_t mark() const;
  void forget(uint64_t mark);

 private:
  mutable Mutex mutex_;
  std::map<RelPath, uint64_t> paths_ GUARDED_BY(mutex_);  // with the count when each was added
  uint64_t count_ GUARDED_BY(mutex_) = 0;
};

}  // namespace hermitfs::overlay
