#pragma once

#include <cstdint>
#include <vector>

#include "base/rel_path.h"
#include "sync/node.h"

namespace hermitfs::sync {

// Checksums of a tree: one for each bucket, over the paths that hash to it. After a reconnect the
// host and the agent compare theirs, and only the buckets that differ are listed again.
struct BucketSums {
  std::vector<uint64_t> sums;  // at least one
  HERMITFS_FIELDS(sums)

  // Empty, with enough buckets for that many paths.
  static BucketSums sized_for(size_t paths);
  void add(const RelPath& path, const Node& node);
  // `other` has as many buckets.
  bool differs_at(const RelPath& path, const BucketSums& other) const;
};

}  // namespace hermitfs::sync
