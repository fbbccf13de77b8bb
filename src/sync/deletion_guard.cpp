#include "sync/deletion_guard.h"

#include <algorithm>

namespace hermitfs::sync {
namespace {

// Those of `lines` that have content on that side, in the order of its digest.
template <class Range>
Ledger::Lines by_content(const Range& lines, Role role) {
  Ledger::Lines sorted;
  for (const Ledger::Line* line : lines)
    if (line->second.now[role].has_content()) sorted.push_back(line);
  std::stable_sort(sorted.begin(), sorted.end(), [role](const auto* a, const auto* b) {
    return a->second.now[role].digest < b->second.now[role].digest;
  });
  return sorted;
}

}  // namespace

std::shared_ptr<DeletionGuard::Tally> DeletionGuard::tally() {
  std::shared_ptr<Tally> tally = tally_.lock();
  if (!tally) tally_ = tally = std::make_shared<Tally>();
  return tally;
}

bool DeletionGuard::lets_through(const Ledger::Lines& removals, bool accepted, Ledger& ledger) {
  const Ledger::Lines arrived =
      removals.empty() ? Ledger::Lines() : by_content(ledger.arrivals(), Role::kSandbox);
  auto arrival = arrived.begin();
  Ledger::Lines heirs;
  Tally wanted;
  for (const Ledger::Line* removal : by_content(removals, Role::kHost)) {
    const Digest& digest = removal->second.now.host.digest;
    const bool supplied = guards_all_ || removal->second.agreed.supplied;
    while (arrival != arrived.end() && (*arrival)->second.now.sandbox.digest < digest) ++arrival;
    if (arrival != arrived.end() && (*arrival)->second.now.sandbox.digest == digest) {
      if (supplied && !guards_all_) heirs.push_back(*arrival);
      ++arrival;
      continue;
    }
    ++wanted.files;
    if (supplied) ++wanted.supplied;
  }

  const std::shared_ptr<Tally> earlier = tally();
  const Tally all{earlier->files + wanted.files, earlier->supplied + wanted.supplied};
  // Once held, they are not let through just because the host has supplied more since.
  holding_ = !accepted && wanted.supplied > 0 && all.files > kFreeDeletions &&
             (holding_ || 2 * all.supplied > guarded_files(ledger) + earlier->supplied);
  held_files_ = holding_ ? wanted.files : 0;
  if (holding_) return false;

  *earlier = accepted ? Tally() : all;
  ledger.arrivals().clear();
  for (const Ledger::Line* heir : heirs)
    ledger.agree(heir->first, {.nodes = heir->second.agreed.nodes, .supplied = true});
  return true;
}

size_t DeletionGuard::guarded_files(const Ledger& ledger) const {
  if (!guards_all_) return ledger.supplied_files();
  return std::ranges::count_if(ledger.rows(), [](const Ledger::Line& line) {
    return !line.second.agreed.supplied && line.second.agreed.nodes.host.has_content();
  });
}

}  // namespace hermitfs::sync
