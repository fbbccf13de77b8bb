#pragma once

#include <functional>
#include <map>
#include <memory>

#include "tree/events.h"
#include "tree/pinned_tree.h"

namespace hermitfs {

// Whether the mount shows an entry of this path and type, be it there or not.
using ShowsPath = std::function<bool(const RelPath& path, bool is_folder)>;

// The events of a folder on this machine, from inotify. Sync's temporary files are left out. Its
// watches also serve a cache, which must hear of every change, whoever made it.
class WorkspaceEvents : public EventSource {
 public:
  struct Change {
    bool renamed = false;    // the name was made, removed or moved
    bool unwatched = false;  // the watches at and below it are gone
  };
  using Changes = std::map<RelPath, Change>;

  // Whether take_changes() tells of every change to the folder and its entries from now on, or else
  // that it is `unwatched`. listen() adds the watch.
  virtual bool watches(const RelPath& folder) = 0;
  // Everything since the last call, also what has happened an instant ago. Only a name that the
  // mount itself is changing just now is left for a later call.
  virtual Changes take_changes() = 0;
  // Soon gives back the watches that no program on the mount needs, if those are many.
  virtual void shed_watches() = 0;
};

// `on_changes` is called when take_changes() may have something, and before events are reported.
std::unique_ptr<WorkspaceEvents> make_workspace_events(std::shared_ptr<PinnedTree> workspace,
                                                       ShowsPath shows,
                                                       std::function<void()> on_changes);

}  // namespace hermitfs
