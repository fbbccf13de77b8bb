#include "history/root_removal.h"

#include <chrono>
#include <ranges>
#include <utility>

#include "history/merge.h"

namespace hermitfs::history {
namespace {

// Well over the longest time between two steps of one removal.
constexpr std::chrono::nanoseconds kLongestRemovalPause = 5min;

OpenStep undo_of_root_removal() {
  OpenStep step(StepKind::kUndo);
  step.info.detail = "the removal of the sandbox's folder";
  return step;
}

Status mark_removal_undone(History& history, const RootRemoval& removal, const OpenStep& undo) {
  return history.tables().transact([&]() -> Status {
    for (const int64_t entry : removal.entries) TRY(history.steps().mark_undone(entry, undo.id));
    return {};
  });
}

Status add_deletions(History& history, const Step& step, RootRemoval& removal) {
  const std::vector<StepEntry> entries = TRY(history.steps().entries(step.id));
  for (const StepEntry& entry : std::views::reverse(entries)) {
    if (!entry.after.absent() || !entry.before.is_syncable() || entry.undone_by != 0) continue;
    const PathRecord record = TRY(history.paths().at(entry.path));
    if (!record.newest.absent()) continue;
    removal.entries.push_back(entry.id);
    if (entry.place == kSandbox) removal.lost.emplace(entry.path, entry.before);
  }
  return {};
}

}  // namespace

Result<RootRemoval> find_root_removal(History& history) {
  RootRemoval removal;
  int64_t later_ns = wall_clock_ns();
  TRY(history.steps().for_each([&](const Step& step) -> Result<bool> {
    const StepInfo& info = step.info;
    // What happens while a command runs is listed as that command's.
    const bool is_unasked =
        info.kind == StepKind::kSync || (info.kind == StepKind::kCommand && !info.status);
    const uint64_t written = info.added + info.modified;
    if (!is_unasked || later_ns - info.time_ns > kLongestRemovalPause.count() ||
        (written > 0 && written >= info.deleted))
      return false;
    later_ns = info.time_ns;
    TRY(add_deletions(history, step, removal));
    return written == 0;
  }));
  return removal;
}

Result<size_t> take_back_root_removal(History& history) {
  size_t count = 0;
  TRY(history.tables().transact([&]() -> Status {
    const RootRemoval removal = TRY(find_root_removal(history));
    count = removal.lost.size();
    if (count == 0) return {};
    OpenStep step = undo_of_root_removal();
    TRY(history.paths().observe(removal.lost, Paths::Origin::kSandbox, &step));
    TRY(mark_removal_undone(history, removal, step));
    TRY(history.close(step));
    return {};
  }));
  return count;
}

Status refill_root(Operation& operation, const RootRemoval& removal, const Rules& rules) {
  operation.step = undo_of_root_removal();
  SandboxTarget sandbox(operation, Paths::Origin::kSandbox);
  Incomings incomings;
  for (const auto& [path, node] : removal.lost) {
    const Verdict verdict = rules.judge(path, Rules::type_of(node.file_mode()));
    const Node present = TRY(sandbox.look(path));
    // Where changes come down freely, the workspace's version is the latest.
    const bool is_held_edit = !verdict.comes_down() && present.has_content() && node.has_content();
    if (verdict.goes_up() && (present.absent() || is_held_edit)) incomings[path] = {present, node};
  }
  Merge merge(sandbox, std::move(incomings), Merge::OnConflict::kKeepOurs);
  TRY(merge.plan());
  TRY(merge.apply());
  return mark_removal_undone(operation.history, removal, operation.step);
}

}  // namespace hermitfs::history
