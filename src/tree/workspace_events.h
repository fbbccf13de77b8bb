#pragma once

#include <functional>
#include <memory>

#include "tree/events.h"
#include "tree/pinned_tree.h"

namespace hermitfs {

// Whether the mount shows an entry of this path and type, be it there or not.
using ShowsPath = std::function<bool(const RelPath& path, bool is_folder)>;

// The events of a folder on this machine, from inotify. Sync's temporary files are left out.
std::unique_ptr<EventSource> make_workspace_events(std::shared_ptr<PinnedTree> workspace,
                                                   ShowsPath shows);

}  // namespace hermitfs
