#pragma once

// `pull` and `push`: merges between the sandbox's recorded tree and a folder on the host.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "history/patch.h"
#include "history/target.h"

namespace hermitfs::history {

struct MergeOptions {
  PathSet paths;  // none for all
  // Whether to name a path is to accept it if it is held, and an error if there is no such path.
  bool accepts_paths = true;
  bool accept_deletes = false;
};

struct PullOptions : MergeOptions {
  std::optional<int64_t> at;  // a step, in place of the newest
};

// A folder that pulls go to. Any but the workspace is a copy, which also gets back the files that
// it lacks.
struct Destination {
  PlaceRecord place;
  std::shared_ptr<PinnedTree> tree;
  Rules rules;
};

// For a folder that is new to the history. It may be the workspace `original`, moved or copied
// after pulls and pushes, so it takes over that one's base wherever it has that version.
Status inherit_bases(History& history, Place original, const Destination& destination);

Status pull(Operation& operation, const Destination& destination, const PullOptions& options);

// What such a pull would change, if it were let through the wipe guard. In a mirror, that is what
// is held. It supplies `patch.read`.
Status write_pull_as_patch(Operation& operation, const Destination& destination,
                           const PullOptions& options, PatchOptions patch);

// `workspace` is the operation's.
Status push(Operation& operation, const Destination& workspace, const MergeOptions& options);

}  // namespace hermitfs::history
