#pragma once

// A history knows its workspace by path, but a fresh clone at that path has none of the work that
// was pulled or synced. Against the old bases, that would look like the user's own edits.

#include <memory>

#include "history/history.h"

namespace hermitfs::history {

// Whether the folder, or its repository, is another one than remember_workspace() saw at that path.
Result<bool> is_replaced(History& history, PinnedTree& workspace);
Status remember_workspace(History& history, PinnedTree& workspace);

// Takes a place's bases back to the seed, but for those that its folder still has.
Status reset_bases(History& history, Place place, const std::shared_ptr<PinnedTree>& workspace);

}  // namespace hermitfs::history
