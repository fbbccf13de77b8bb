#pragma once

#include "tree/pinned_tree.h"

namespace hermitfs::sync {

// Whether any process has the file behind `fd` open, or mapped, for writing. `fd` itself must be
// read-only. Where the kernel grants no lease (another user's file, gVisor, a network filesystem),
// only the descriptors of the processes that this one may inspect are seen.
bool has_writer(int fd);
// False for a path that is not a readable, regular file.
bool has_writer(const PinnedTree& tree, const RelPath& path);

}  // namespace hermitfs::sync
