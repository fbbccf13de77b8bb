#pragma once

#include <memory>

#include "sync/ledger.h"

namespace hermitfs::sync {

// Tells a command that tidies up from one that wipes the workspace.
class DeletionGuard {
 public:
  static constexpr size_t kFreeDeletions = 20;

  struct Tally {
    size_t files = 0;
    size_t supplied = 0;  // of those
  };

  // If `guards_all`, every file counts as one that the host supplied.
  explicit DeletionGuard(bool guards_all) : guards_all_(guards_all) {}
  // As an earlier process left it.
  void resume_holding() { holding_ = true; }

  // While a command holds this, deletions add up from one barrier to the next, so that those of
  // other commands do not let a slow wipe through in slices.
  std::shared_ptr<Tally> tally();

  // At a barrier: whether `removals`, all of them from the host, may be made. A file that was moved
  // hands its `supplied` on, in `ledger`.
  bool lets_through(const Ledger::Lines& removals, bool accepted, Ledger& ledger);
  bool holding() const { return holding_; }
  size_t held_files() const { return held_files_; }

 private:
  size_t guarded_files(const Ledger& ledger) const;

  const bool guards_all_;
  bool holding_ = false;
  size_t held_files_ = 0;
  std::weak_ptr<Tally> tally_;
};

}  // namespace hermitfs::sync
