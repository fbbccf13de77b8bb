#pragma once

#include <cstdint>
#include <vector>

#include "base/rel_path.h"
#include "sync/node.h"

namespace hermitfs::sync {

// A tree boiled down to a few sums, each over the paths that hash to its bucket. After a reconnect
// the host and the agent compare theirs, and only the buckets that differ are listed again.
struct Summary {
  std::vector<uint64_t> sums;  // at least one
  HERMITFS_FIELDS(sums)

  // Empty, with enough buckets for that many paths.
  static Summary sized_for(size_t paths);
  void add(const RelPath& path, const Node& node);
  // `other` has as many buckets.
  bool differs_at(const RelPath& path, const Summary& other) const;
};

}  // namespace hermitfs::sync
