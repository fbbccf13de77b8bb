#pragma once

// A list of what a tree held, in RelPath's order. A rescue leaves out only what is listed, so a
// manifest that is lost or set aside costs space and never work.

#include <string>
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

Status store_manifest(const std::string& path, const Manifest& manifest);
// Empty if there is no such file, or if it is of a later format. kDamaged if it is damaged.
Result<Manifest> load_manifest(const std::string& path);

}  // namespace hermitfs::sync
