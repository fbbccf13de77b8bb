#pragma once

#include <optional>

#include "sync/ledger.h"
#include "sync/reconcile.h"
#include "sync/remarks.h"
#include "tree/rules.h"

namespace hermitfs::sync {

// Does the part of a Plan that is only bookkeeping: agreements, remarks, and names for conflicts.
class Clerk {
 public:
  // `rules` may change while this lives.
  Clerk(Ledger& ledger, Remarks& remarks, const Rules& rules, bool one_way)
      : ledger_(ledger), remarks_(remarks), rules_(rules), one_way_(one_way) {}

  // Leaves `plan` with its additions and removals alone, and among them the changes that settle its
  // conflicts. `policy` is the one that it was made under.
  void file(Plan& plan, const Policy& policy);
  // Says that `removals`, which are from the host, are held, or with no `files` that they are not.
  // The host has lost `earlier` files before them.
  void mark_held(const Ledger::Lines& removals, size_t files, uint64_t earlier);

 private:
  void close(const Ledger::Line& line, const Agreement& agreement, std::optional<Remark> remark);
  void close_agreed(const Ledger::Line& line);
  void close_foreign(const Ledger::Line& line);
  std::string summarise_wipe(size_t files, uint64_t earlier) const;
  void announce_kept(const Ledger::Line& line);
  void set_aside(const Ledger::Line& line, Plan& plan, const Policy& policy);
  void copy_aside(const Ledger::Line& line, Plan& plan, const Policy& policy);
  Result<RelPath> free_conflict_path(const RelPath& path) const;
  // Whether that side has the folder that holds `path`.
  bool has_parent(Role role, const RelPath& path) const;

  Ledger& ledger_;
  Remarks& remarks_;
  const Rules& rules_;
  const bool one_way_;
};

}  // namespace hermitfs::sync
