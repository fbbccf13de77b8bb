#pragma once

#include <string>
#include <vector>

#include "remotefs/remote_tree.h"

namespace hermitfs {

// What `exec`, `sync`, `pull` and `unmount` say while files lack a write: a sentence for each of
// the first few. Nothing if no file does, or if `tree` is null, as in mirror mode.
std::vector<std::string> describe_lost_writes(RemoteTree* tree);

}  // namespace hermitfs
