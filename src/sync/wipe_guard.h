#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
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

  // Visits guarded files that are to stay, until `visit` returns false.
  using Survivors = std::function<void(const std::function<bool(const RelPath&)>& visit)>;

  // A SyncState that has only some of the tree's paths needs `survivors`.
  explicit WipeGuard(SyncState& sync_state, Survivors survivors = nullptr)
      : sync_state_(sync_state), survivors_(std::move(survivors)) {}

  const State& state() const { return state_; }
  // As an earlier process left it.
  void resume(const State& state) { state_ = state; }

  // At a barrier: whether `removals`, all of them from the host, may be made. The new name of a
  // moved file inherits its `supplied` in the SyncState.
  bool allows(const Rows& removals, bool accepted);
  // Between barriers: those of `removals` that need not wait for one.
  Rows allowed_early(const Rows& removals);
  // Whether a program may remove or empty the host's file, which then counts as lost.
  bool admit_loss(const RelPath& path);
  // After an undo has given back this many.
  void credit(uint64_t files) { state_.lost -= std::min(files, state_.lost); }

  size_t held_files() const { return held_files_; }
  // How many files of any kind it has allowed to go, except those that had only just come down.
  uint64_t removed_files() const { return removed_files_; }

 private:
  struct Losses;

  struct Remainder {
    uint64_t files = 0;
    uint64_t visible = 0;  // of those, outside the top-level dot-names
  };

  Losses assess(const Rows& removals) const;
  // It stops counting at `enough` files, once one of them is visible.
  Remainder count_remainder(const Losses& losses, uint64_t enough) const;
  bool is_wipe(const Losses& losses) const;

  SyncState& sync_state_;
  const Survivors survivors_;
  State state_;
  // Removals that were allowed but have not happened yet, as when a program has the file open.
  std::set<RelPath> counted_;
  uint64_t admissible_ = 0;  // losses that admit_loss() may allow without counting again
  size_t held_files_ = 0;
  uint64_t removed_files_ = 0;
};

}  // namespace hermitfs::sync
