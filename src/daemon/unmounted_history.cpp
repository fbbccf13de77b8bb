#include "daemon/unmounted_history.h"

#include <fmt/format.h>

#include <filesystem>

#include "history/replaced_workspace.h"
#include "sync/engine.h"

namespace hermitfs {

Result<std::unique_ptr<UnmountedHistory>> UnmountedHistory::open(const std::string& folder,
                                                                 bool is_kept) {
  std::unique_ptr<UnmountedHistory> self(new UnmountedHistory());
  const std::string state_folder =
      is_kept ? folder : std::filesystem::path(folder).parent_path().native();
  self->history_ = TRY(history::History::open(folder));
  history::History& history = *self->history_;
  self->turn_ = TRY(lock_history(state_folder));
  const std::optional<history::PlaceRecord> place = TRY(history.workspace());
  if (!place) return Error{ENOENT, "nothing is recorded, since the sandbox had no --workspace"};
  self->is_mirror_ = place->mirrored;
  if (place->mirrored && !is_kept)
    self->mirror_lock_ = TRY(sync::lock_state(state_folder + "/mirror"));
  TRY(history::recover_steps(history));
  self->workspace_ = PinnedTree::pin(place->folder);
  if (const auto tree = self->workspace_.value_or(nullptr); tree && !place->mirrored) {
    if (TRY(history::is_replaced(history, *tree)))
      TRY(history::reset_bases(history, place->id, tree));
    TRY(history::remember_workspace(history, *tree));
  }
  const history::HistorySettings settings = TRY(history.settings());
  self->requests_.emplace(history, self->workspace_.value_or(nullptr), state_folder, place->folder)
      .set_root_is_home(settings.root_is_home);
  return self;
}

Result<HistoryReport> UnmountedHistory::pull(const ctl::Pull& request) {
  if (!request.at) {
    const int64_t latest = TRY(history_->steps().latest_number());
    return Error{ENOTCONN, fmt::format("without a mount, only what was recorded can be pulled; add "
                                       "`--at {}` for the latest step, or mount the sandbox",
                                       latest)};
  }
  if (request.destination.empty()) TRY(workspace_);
  history::Operation operation{*history_, workspace_.value_or(nullptr), nullptr, request.dry_run};
  return finish(operation, requests_->pull(operation, request));
}

Result<HistoryReport> UnmountedHistory::undo(ctl::Undo request) {
  std::optional<history::Step> step;
  if (request.step)
    step = TRY(history_->steps().at(*request.step));
  else if (!request.to && !request.redo)
    TRY(history_->steps().for_each([&](const history::Step& each) {
      if (history::bare_undo_takes(each.info.kind) && !each.is_undone) step = each;
      return !step;
    }));
  // A mirror's sync would take the change for the host's own, and send it up.
  if (!step || step->info.kind != history::StepKind::kPull ||
      (is_mirror_ && step->info.detail.empty()))
    return Error{ENOTCONN, "that needs the sandbox, which is not mounted; mount it again"};
  request.step = step->number;
  history::Operation operation{*history_, workspace_.value_or(nullptr), nullptr, request.dry_run};
  const Result<history::Undone> undone = requests_->undo(operation, request);
  return finish(operation, undone ? Status() : undone.error());
}

Result<HistoryReport> UnmountedHistory::finish(history::Operation& operation,
                                               const Status& outcome) {
  HistoryReport report = TRY(requests_->finish(operation, outcome));
  TRY(history_->tables().flush());
  return report;
}

}  // namespace hermitfs
