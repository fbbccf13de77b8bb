#pragma once

// A list of what a tree held, in RelPath's order. A rescue leaves out only what is listed, so a
// manifest that lacks something costs space and never work.

#include <vector>

#include "base/rel_path.h"
#include "sync/node.h"

namespace hermitfs::sync {

struct ManifestEntry {
  RelPath path;
  uint32_t mode = 0;  // type and permissions
  uint64_t size = 0;
  Digest digest;
  HERMITFS_FIELDS(path, mode, size, digest)
  bool operator==(const ManifestEntry&) const = default;

  // For a file, folder or symlink.
  static ManifestEntry of(RelPath path, const Node& node);
};

using Manifest = std::vector<ManifestEntry>;

// This many entries always fit in one record.
inline constexpr size_t kManifestBatchSize = 256;

}  // namespace hermitfs::sync
