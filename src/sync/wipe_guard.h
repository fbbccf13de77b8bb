#pragma once

#include <algorithm>
#include <cstdint>
#include <set>

#include "sync/sync_state.h"

namespace hermitfs::sync {

// Tells commands that tidy up from those that wipe the workspace. It counts the guarded files (see
// is_guarded()) that the host has lost since it last accepted a loss.
class WipeGuard {
 public:
  // This many may always go, unless they are the whole project.
  static constexpr size_t kFreeLosses = 20;

  struct State {
    bool holding = false;
    uint64_t lost = 0;
  };

  WipeGuard(SyncState& sync_state, bool one_way) : sync_state_(sync_state), one_way_(one_way) {}

  const State& state() const { return state_; }
  // As an earlier process left it.
  void resume(const State& state) { state_ = state; }

  // At a barrier: whether `removals`, all of them from the host, may be made. The new name of a
  // moved file inherits its `supplied` in the SyncState.
  bool allows(const Rows& removals, bool accepted);
  // Between barriers: those of `removals` that need not wait for one.
  Rows allowed_early(const Rows& removals);
  // After an undo has given back this many.
  void credit(uint64_t files) { state_.lost -= std::min(files, state_.lost); }

  size_t held_files() const { return held_files_; }
  // How many files of any kind it has allowed to go, except those that had only just come down.
  uint64_t removed_files() const { return removed_files_; }

 private:
  struct Losses;

  Losses assess(const Rows& removals) const;
  bool is_wipe(const Losses& losses) const;

  SyncState& sync_state_;
  const bool one_way_;
  State state_;
  // Removals that were allowed but have not happened yet, as when a program has the file open.
  std::set<RelPath> counted_;
  size_t held_files_ = 0;
  uint64_t removed_files_ = 0;
};

}  // namespace hermitfs::sync
