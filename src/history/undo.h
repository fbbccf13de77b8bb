#pragma once

// `undo` and `redo`. Each is a step of its own, which turns other steps' entries around.

#include <functional>
#include <optional>
#include <string>

#include "history/target.h"

namespace hermitfs::history {

struct UndoOptions {
  // With none of these three, it takes back the latest step that is not a person's own writing.
  std::optional<int64_t> step;
  std::optional<int64_t> to;  // every step after this one
  bool redo = false;
  PathSet paths;  // none for all

  // For a mirror: the held deletions that its sync is giving back to the sandbox.
  PathSet given_back;
  // The rules of a folder on the host.
  std::function<Result<Rules>(const PinnedTree&)> rules_of;
  std::string mountpoint;  // for the commands that it advises

  bool names_steps() const { return step || to; }
};

// What a mirror's sync must hear of.
struct Undone {
  size_t recovered = 0;  // the workspace's files that had been deleted or emptied
  Nodes held_again;      // the paths whose pull was taken back, with their bases
};

// A path that has changed since stays as it is, and is named as a failure.
// ENOENT if there is nothing to undo.
Result<Undone> undo(Operation& operation, const UndoOptions& options);

}  // namespace hermitfs::history
