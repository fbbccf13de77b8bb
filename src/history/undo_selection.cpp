#include "history/undo_selection.h"

#include <fmt/format.h>

#include <algorithm>

namespace hermitfs::history {

std::string Selection::describe() const {
  const auto number = [](const auto& step) { return step.second.number; };
  const auto [first, last] = std::ranges::minmax_element(steps, {}, number);
  return first == last ? fmt::format("step {}", number(*first))
                       : fmt::format("steps {} to {}", number(*first), number(*last));
}

Result<Selection> Selector::next() {
  selection_ = {};
  if (options_.step) {
    TRY(add(TRY(steps_.at(*options_.step)), options_.paths));
  } else if (options_.to) {
    TRY(history_.last_entry_of(*options_.to));
    for (const Step& step : TRY(steps_.after(*options_.to, INT64_MAX)))
      if (step.info.kind != StepKind::kWorkspace && step.info.kind != StepKind::kAdopt)
        TRY(add(step, options_.paths));
  } else if (options_.paths.empty()) {
    TRY(add_latest());
  } else {
    for (const RelPath& path : options_.paths) TRY(add_latest_touching(path));
  }
  std::ranges::sort(selection_.entries, {}, &StepEntry::id);
  return std::move(selection_);
}

Result<bool> Selector::add(const Step& step, const PathSet& paths) {
  std::vector<StepEntry> entries = TRY(steps_.entries(step.id));
  std::erase_if(entries, [&](const StepEntry& entry) {
    return taken_.contains(entry.id) || (entry.undone_by != 0 && !options_.names_steps());
  });
  const auto chosen = [&](const StepEntry& entry) { return is_chosen(paths, entry.path); };
  if (std::ranges::none_of(entries, chosen)) return false;
  for (StepEntry& entry : entries) {
    const bool held_them =
        entry.before.is_folder() && !entry.after.is_folder() && is_above_chosen(paths, entry.path);
    if (!chosen(entry) && !held_them) continue;
    taken_.insert(entry.id);
    selection_.entries.push_back(std::move(entry));
  }
  selection_.steps.emplace(step.id, step);
  return true;
}

// Nobody can tell whose changes those are that came while a command ran, so they go with it.
Status Selector::add_latest() {
  std::optional<int64_t> since;
  return steps_.for_each([&](const Step& step) -> Result<bool> {
    const StepKind kind = step.info.kind;
    if (since && step.number <= *since) return false;
    const bool is_wanted = since           ? kind == StepKind::kCommand || kind == StepKind::kSync
                           : options_.redo ? kind == StepKind::kUndo
                                           : bare_undo_takes(kind);
    if (!is_wanted || step.is_undone || !TRY(add(step, {}))) return true;
    if (step.info.since) since = std::min(*step.info.since, since.value_or(INT64_MAX));
    return since.has_value();
  });
}

Status Selector::add_latest_touching(const RelPath& path) {
  for (const int64_t number : TRY(steps_.touching(path))) {
    const Step step = TRY(steps_.at(number));
    const StepKind kind = step.info.kind;
    if ((kind <= StepKind::kMountWrite || kind == StepKind::kAdopt) && TRY(add(step, {path})))
      break;
  }
  return {};
}

}  // namespace hermitfs::history
