#pragma once

#include <memory>

#include "overlay/sides.h"

namespace hermitfs::overlay {

// The tree that commands see: the workspace's entries where they cross, and the sandbox's
// everywhere else. Each call goes to the side that has its path. `sides` must outlive it.
std::unique_ptr<Tree> make_overlay_tree(Sides& sides);

}  // namespace hermitfs::overlay
