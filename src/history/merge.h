#pragma once

// The three-way merge of a pull, a push or an undo. It is the sync's, in one direction and over
// the given paths alone, and it merges by line where the sync would see a conflict.

#include <functional>
#include <map>
#include <vector>

#include "history/target.h"
#include "sync/reconcile.h"
#include "sync/wipe_guard.h"

namespace hermitfs::history {

class Merge {
 public:
  // What a conflict gives. Of two versions, the host's keeps the name.
  enum class OnConflict { kCopy, kKeepOurs };

  struct Guard {
    sync::WipeGuard::State state;
    bool accepts_all = false;
    PathSet accepted;
    // Whether the loss of the target's file at that path counts.
    std::function<bool(const PathRecord&)> protects;
  };

  Merge(Target& target, Incomings incomings, OnConflict on_conflict)
      : target_(target), incomings_(std::move(incomings)), on_conflict_(on_conflict) {}

  // Changes nothing.
  Status plan();
  // Takes the deletions out of the plan if they are a wipe, and returns how many files those are.
  // `moved` gets the new names of protected files.
  Result<size_t> hold_wipe(Guard& guard, PathSet& moved);
  // Makes the edits, except in a dry run, and reports them to the operation.
  Status apply();

  const Incomings& incomings() const { return incomings_; }
  const std::vector<Edit>& edits() const { return edits_; }
  // Each path whose incoming change is now merged, with what the target has there.
  const Nodes& settled() const { return settled_; }
  // The paths at which the target's own change has won over the incoming one.
  const PathSet& kept() const { return kept_; }

 private:
  Result<Node> ours(const RelPath& path);
  Status load(const RelPath& path, const Incoming& incoming);
  Status load_surroundings();
  void merge_mode(const RelPath& path, const Incoming& incoming);
  Status merge_by_line(const RelPath& path, const Incoming& incoming);
  Status add_edit(const sync::Change& change, bool is_late);
  Status resolve_conflict(const RelPath& path);
  void settle_folders();
  void report(const Edit& edit);

  Target& target_;
  const Incomings incomings_;
  const OnConflict on_conflict_;
  // The target is its host, whichever machine it is on. Times are left out.
  sync::SyncState state_;
  Nodes ours_;
  std::map<RelPath, std::string> merged_;
  std::vector<Edit> edits_;
  PathSet refused_;
  Nodes settled_;
  PathSet kept_;
};

// Moves the base of `path` in a folder, as a part of the step. `present` is what the folder has.
Status move_base(Operation& operation, Place place, const RelPath& path, const Node& present,
                 const Node& from, const Node& to);

}  // namespace hermitfs::history
