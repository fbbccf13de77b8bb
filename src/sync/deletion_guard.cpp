#include "sync/deletion_guard.h"

#include <algorithm>
#include <map>

namespace hermitfs::sync {

std::shared_ptr<DeletionGuard::Tally> DeletionGuard::tally() {
  std::shared_ptr<Tally> tally = tally_.lock();
  if (!tally) tally_ = tally = std::make_shared<Tally>();
  return tally;
}

bool DeletionGuard::lets_through(const std::vector<Change>& removals, bool accepted,
                                 Ledger& ledger) {
  Tally wanted;
  std::multimap<Digest, const RelPath*> arrived;
  for (const RelPath& path : arrivals_)
    if (const Node& node = ledger.at(path).now.sandbox; node.has_content() && !removals.empty())
      arrived.emplace(node.digest, &path);
  std::vector<RelPath> heirs;
  for (const Change& removal : removals) {
    if (!removal.expected.has_content()) continue;
    const bool supplied = guards_all_ || ledger.at(removal.path).agreed.supplied;
    if (const auto moved = arrived.extract(removal.expected.digest)) {
      if (supplied && !guards_all_) heirs.push_back(*moved.mapped());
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
  arrivals_.clear();
  for (const RelPath& heir : heirs)
    ledger.agree(heir, {.nodes = ledger.at(heir).agreed.nodes, .supplied = true});
  return true;
}

size_t DeletionGuard::guarded_files(const Ledger& ledger) const {
  if (!guards_all_) return ledger.supplied_files();
  return std::ranges::count_if(ledger.rows(), [](const Ledger::Line& line) {
    return !line.second.agreed.supplied && line.second.agreed.nodes.host.has_content();
  });
}

}  // namespace hermitfs::sync
