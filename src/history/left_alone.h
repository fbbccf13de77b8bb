#pragma once

#include "history/history.h"
#include "sync/sync_state.h"

namespace hermitfs::history {

// The paths that a mirror leaves alone, since the sandbox had them before the first sync. The
// history lists them, or a restore would take them for files that the host has deleted.
class LeftAlone {
 public:
  explicit LeftAlone(History& history) : history_(history) {}

  // The stored list. A folder stands for all that it holds.
  static Result<PathSet> load(History& history);
  // Gives them no base in `place`, so that a pull brings them like any other new file.
  static Status hand_over(History& history, Place place);

  // Updates the stored list, after a sync.
  Status follow(const sync::SyncState& sync_state);
  // For a new sandbox.
  void forget() { is_stored_ = false; }
  bool contains(const RelPath& path) const { return is_within(tops_, path); }
  // As many as are worth the wait of a first mount.
  Nodes small_files(const sync::SyncState& sync_state) const;

 private:
  History& history_;
  PathSet tops_;
  bool is_stored_ = false;
};

}  // namespace hermitfs::history
