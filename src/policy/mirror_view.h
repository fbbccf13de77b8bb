#pragma once

#include <memory>

#include "tree/pinned_tree.h"
#include "tree/tree.h"

namespace hermitfs {

// The host's workspace as a mirror mount shows it. Excluded paths are hidden, and paths that would
// not come down from the sandbox are read-only, so that the mount cannot bypass the rules. It
// follows changes to .hermitignore, and fails if that file is unreadable or malformed now.
Result<std::unique_ptr<Tree>> make_mirror_view(std::shared_ptr<PinnedTree> workspace,
                                               bool root_is_home);

}  // namespace hermitfs
