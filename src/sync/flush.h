#pragma once

#include <string>
#include <vector>

#include "tree/pinned_tree.h"

namespace hermitfs::sync {

// Past this many paths, flushing their whole filesystem is the quicker way.
inline constexpr size_t kMaxPathsToFlush = 128;

// Puts `paths` and their folders on the disk. If there are too many, or one cannot be opened, it
// flushes the filesystems that hold the folders in `filesystems` instead.
Status flush_paths(PinnedTree& tree, const std::vector<RelPath>& paths,
                   const std::vector<RelPath>& filesystems = {RelPath()});

// An id that changes whenever unflushed writes to the tree may have been lost: after a reboot, or
// once its filesystem was mounted anew.
std::string boot_of(PinnedTree& tree);

}  // namespace hermitfs::sync
