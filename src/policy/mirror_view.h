#pragma once

#include <memory>

#include "tree/pinned_tree.h"
#include "tree/tree.h"

namespace hermitfs {

// The host's workspace as a mirror mount shows it. What is each side's own is hidden, and what
// would not come down from the sandbox is read-only, so that the mount is no way around the rules.
// It follows changes to .hermitignore. Fails if that file is unreadable or malformed now.
Result<std::unique_ptr<Tree>> make_mirror_view(std::shared_ptr<PinnedTree> workspace,
                                               bool root_is_home);

}  // namespace hermitfs
