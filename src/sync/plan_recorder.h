#pragma once

#include <optional>

#include "policy/rules.h"
#include "sync/problems.h"
#include "sync/reconcile.h"
#include "sync/sync_state.h"

namespace hermitfs::sync {

// Does the part of a Plan that is only bookkeeping: agreements, remarks, and names for conflicts.
class PlanRecorder {
 public:
  // `rules` may change while this lives.
  PlanRecorder(SyncState& sync_state, Problems& problems, const Rules& rules, bool one_way)
      : sync_state_(sync_state), problems_(problems), rules_(rules), one_way_(one_way) {}

  // Leaves `plan` with its additions and removals alone, and among them the changes that settle its
  // conflicts. `policy` is the one that it was made under.
  void file(Plan& plan, const Policy& policy);
  // Says that `removals`, which are from the host, are held, or with no `files` that they are not.
  // The host has lost `earlier` files before them.
  void mark_held(const SyncState::Lines& removals, size_t files, uint64_t earlier);

 private:
  void close(const SyncState::Line& line, const Agreement& agreement,
             std::optional<Problem> problem);
  void close_agreed(const SyncState::Line& line);
  void close_foreign(const SyncState::Line& line);
  std::string summarise_wipe(size_t files, uint64_t earlier) const;
  void announce_kept(const SyncState::Line& line);
  void set_aside(const SyncState::Line& line, Plan& plan, const Policy& policy);
  void copy_aside(const SyncState::Line& line, Plan& plan, const Policy& policy);
  Result<RelPath> free_conflict_path(const RelPath& path) const;
  // Whether that side has the folder that holds `path`.
  bool has_parent(Role role, const RelPath& path) const;

  SyncState& sync_state_;
  Problems& problems_;
  const Rules& rules_;
  const bool one_way_;
};

}  // namespace hermitfs::sync
