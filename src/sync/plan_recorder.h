#pragma once

#include <optional>

#include "policy/rules.h"
#include "sync/problems.h"
#include "sync/reconcile.h"
#include "sync/sync_state.h"

namespace hermitfs::sync {

// What to say of a node that is not syncable.
Problem problem_of_node(Role role, const RelPath& path, const Node& node, const Rules& rules);

// Does the bookkeeping of a Plan: baseline entries, problems, and names for conflict copies.
class PlanRecorder {
 public:
  // `rules` may change while this lives.
  PlanRecorder(SyncState& sync_state, Problems& problems, const Rules& rules)
      : sync_state_(sync_state), problems_(problems), rules_(rules) {}

  // Records all but the plan's additions and removals, and adds to those the changes that resolve
  // its conflicts. `options` are the ones that it was made with.
  void record(Plan& plan, const PlanOptions& options);
  // Reports `removals` from the host as held, or with no `files` as no longer held. `earlier`
  // counts the files that the host lost before them.
  void mark_held(const Rows& removals, size_t files, uint64_t earlier);

 private:
  void record_row(const Row& row, const BaselineEntry& entry, std::optional<Problem> problem);
  void forget_if_both_left(const Row& row);
  void record_no_change(const Row& row);
  void record_left_alone(const Row& row);
  std::string summarise_wipe(size_t files, uint64_t earlier) const;
  void announce_kept(const Row& row);
  void set_aside(const Row& row, Plan& plan, const PlanOptions& options);
  Result<RelPath> free_conflict_path(const RelPath& path) const;
  // Whether that side has the folder that holds `path`.
  bool has_parent(Role role, const RelPath& path) const;

  SyncState& sync_state_;
  Problems& problems_;
  const Rules& rules_;
};

}  // namespace hermitfs::sync
