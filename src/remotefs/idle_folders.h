#pragma once

#include <set>
#include <vector>

#include "remotefs/inode_table.h"

namespace hermitfs {

// The topmost watched folders whose watches the agent can give back: nothing at or below them is
// `needed`, or was listed or checked after `since`. A folder in use is checked every minute. One
// without subfolders is left out, since its parent needs a watch on it in any case.
std::vector<RelPath> find_idle_folders(const InodeTable& inodes, std::set<RelPath> needed,
                                       Clock::time_point since);

}  // namespace hermitfs
