#pragma once

#include <string>
#include <vector>

#include "tree/pinned_tree.h"

namespace hermitfs::sync {

// Past this many paths, flushing their whole filesystem is the quicker way.
inline constexpr size_t kMostPathsToFlush = 128;

// Puts `paths` on the disk, with their names; those that are gone count by their folders alone.
Status flush_paths(PinnedTree& tree, const std::vector<RelPath>& paths);
// Flushes the filesystems that hold these folders.
Status flush_filesystems(PinnedTree& tree, const std::vector<RelPath>& folders);

// Is another one whenever what was written to the tree, and not flushed, may have been lost: after
// a reboot, or once its filesystem was mounted anew.
std::string boot_of(PinnedTree& tree);

}  // namespace hermitfs::sync
