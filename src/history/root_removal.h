#pragma once

// `rm -r` of the sandbox's root takes a while, and its first part is recorded, and applied to a
// mirror, like any other deletions. Once the root is gone, those prove to be nobody's work.

#include <cstdint>
#include <vector>

#include "history/target.h"

namespace hermitfs::history {

// What went with the root.
struct RootRemoval {
  Nodes lost;                    // each path's last version
  std::vector<int64_t> entries;  // that recorded deletions
};

// The deletions of the last few minutes that no command's end, pull or other work has followed.
// The sandbox's steps must be closed.
Result<RootRemoval> find_root_removal(History& history);

// For remote mode: gives them back to the newest tree, as an undo, so that neither a pull nor a
// restore takes them over. Returns how many paths those are.
Result<size_t> take_back_root_removal(History& history);

// For a mirror, whose new root was seeded from the workspace: writes there what the seed lacks, as
// the operation's step. The sync then brings it down as far as the `rules` allow.
Status refill_root(Operation& operation, const RootRemoval& removal, const Rules& rules);

}  // namespace hermitfs::history
