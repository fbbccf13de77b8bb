#pragma once

#include "policy/rules.h"
#include "sync/side.h"
#include "sync/sync_state.h"

namespace hermitfs::sync {

// Keeps a mirror's history. The Engine tells it what changes on both sides, and what is about to be
// replaced on the host.
class Recorder {
 public:
  virtual ~Recorder() = default;

  // Whether a file that takes `bytes` could be kept at all.
  virtual Status check_room(uint64_t bytes) const = 0;
  // See ApplyHooks::before_change() and cancel().
  virtual Status keep(const RelPath& path, const Node& before, const Node& after, bool appends) = 0;
  virtual void cancel() = 0;

  // The changes that scans have found, and those that the sandbox has taken from the host.
  virtual void host_changed(const RelPath& path, const Node& before, const Node& after) = 0;
  virtual void sandbox_changed(const Update& update) = 0;
  virtual void pushed(const RelPath& path, const Node& result) = 0;
  // What it was told of the sandbox is not the whole truth: only the SyncState is. `is_new` says
  // that it is another sandbox, whose files are nobody's changes.
  virtual void lost_track(bool is_new) = 0;
  // Stores what it was told. `sync_state` is null while the sandbox's listing is incomplete.
  virtual void commit(const SyncState* sync_state, const Rules& rules) = 0;
  // A pass has done all that it could, so what still differs is held.
  virtual void synced(const SyncState& sync_state, const Rules& rules) = 0;
};

}  // namespace hermitfs::sync
