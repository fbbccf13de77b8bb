#pragma once

#include "history/history.h"
#include "sync/manifest.h"
#include "sync/side.h"

namespace hermitfs::history {

// Makes a seed the start of a history. It stores the bytes of the first few thousand files as they
// pass, and leaves the rest to a Copier, so that a large seed is hardly slower for it.
class SeedRecorder {
 public:
  explicit SeedRecorder(History& history)
      : history_(history), writer_(history.store(), history.room_for(Need::kCopy)) {}

  // Takes the deltas of sync::send_diff().
  void add(const sync::Delta& delta);
  // After the last delta. The tree counts as known only from published() on.
  Status store();
  // With `in_place`, the sandbox may have had other files before.
  Status published(bool in_place);

 private:
  History& history_;
  ContentWriter writer_;
  Nodes nodes_;
  Hasher hasher_;  // of a file that comes in several pieces
  bool is_storing_ = false;
  uint64_t stored_ = 0;
};

// What the sandbox was seeded with, in the order of the paths.
Result<sync::Manifest> seed_manifest(History& history);

}  // namespace hermitfs::history
