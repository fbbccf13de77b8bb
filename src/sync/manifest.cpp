#include "sync/manifest.h"

namespace hermitfs::sync {

ManifestEntry ManifestEntry::of(RelPath path, const Node& node) {
  return {std::move(path), node.file_mode(), node.size,
          node.is_folder() ? Digest::of("") : node.digest};
}

}  // namespace hermitfs::sync
