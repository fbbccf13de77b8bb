#pragma once

#include <memory>

#include "overlay/kept_entries.h"

namespace hermitfs::overlay {

// The tree that commands see: the workspace's entries where they cross, and the sandbox's
// everywhere else. Each call goes to the side that has its path. The arguments must outlive it.
std::unique_ptr<Tree> make_overlay_tree(Sides& sides, KeptEntries& kept);

}  // namespace hermitfs::overlay
