#include "tree/ordered_walk.h"

namespace hermitfs {

Result<OrderedWalk> OrderedWalk::start(Tree& tree, Filter wanted) {
  OrderedWalk walk(tree, std::move(wanted));
  TRY(walk.enter({}));
  return walk;
}

Status OrderedWalk::enter(const RelPath& folder) {
  std::vector<Entry> entries = TRY(tree_->list(folder));
  const size_t too_long = std::erase_if(entries, [&](const Entry& entry) {
    return folder.str().size() + 1 + entry.name.size() > RelPath::kMaxLength;
  });
  levels_.push_back({folder, std::move(entries)});
  return too_long == 0 ? Status() : os_error("list", ENAMETOOLONG);
}

std::optional<OrderedWalk::Step> OrderedWalk::next() {
  while (!levels_.empty()) {
    Level& level = levels_.back();
    if (level.next == level.entries.size()) {
      levels_.pop_back();
      continue;
    }
    Entry& entry = level.entries[level.next++];
    Step step{*level.folder.child(entry.name), std::move(entry.attr)};
    if (wanted_ && !wanted_(step.path, step.attr)) continue;
    step.problem = step.attr.problem;
    if (step.attr.is_folder() && step.problem == 0) step.problem = enter(step.path).code();
    if (step.problem != ENOENT) return step;
  }
  return {};
}

}  // namespace hermitfs
