#include "daemon/history_requests.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "daemon/sync_progress.h"
#include "history/migration.h"
#include "history/pull.h"
#include "history/replaced_workspace.h"

namespace hermitfs {
namespace {

// Well within what the control socket carries.
constexpr size_t kMaxChangeListSize = 48 << 20;

Status check_destination(const std::string& path) {
  std::error_code unknown;
  const std::string home = std::filesystem::weakly_canonical(TRY(home_folder()), unknown);
  if (folder_contains(path, home))
    return Error{EINVAL, printable(path) +
                             " is or holds the home folder, which a sandbox must not write to; "
                             "choose a project's folder"};
  for (const std::string& own : {TRY(state_home_path()), TRY(cache_home_path())}) {
    const std::string real = std::filesystem::weakly_canonical(own, unknown);
    if (folder_contains(path, real) || folder_contains(real, path))
      return Error{EINVAL, fmt::format("{} overlaps hermitfs's own folder {}; choose another",
                                       printable(path), printable(own))};
  }
  return {};
}

}  // namespace

Result<UniqueFd> lock_history(const std::string& state_folder) {
  return open_locked(state_folder + "/history-lock", O_RDWR | O_CREAT,
                     [] { return InterruptScope::check(); });
}

ctl::SyncResult show_report(const HistoryReport& report, ProgressSink& user) {
  return {show_notices(report.notices, user).clean, report.output};
}

Status HistoryRequests::note_mount(bool root_is_home) {
  root_is_home_ = root_is_home;
  if (workspace_) TRY(history::remember_workspace(history_, *workspace_));
  return history_.change_settings([&](history::HistorySettings& settings) {
    settings.mountpoint = mountpoint_;
    settings.root_is_home = root_is_home;
  });
}

WorkspaceRules& HistoryRequests::rules_of(const std::string& folder) {
  return rules_.try_emplace(folder, folder, root_is_home_).first->second;
}

Error HistoryRequests::no_workspace(const char* advice) const {
  return {EINVAL,
          fmt::format("{} was mounted without --workspace; {}", printable(mountpoint_), advice)};
}

Result<std::string> HistoryRequests::destination_of(const ctl::Pull& request) const {
  if (request.destination.empty() && !workspace_)
    return no_workspace("name a folder with --to DEST");
  if (request.destination.empty()) return workspace_->root_path();
  TRY(check_destination(request.destination));
  return request.destination;
}

// A dry run makes no destination. An empty folder in the state folder stands in for it.
Result<std::shared_ptr<PinnedTree>> HistoryRequests::pin_destination(const std::string& path,
                                                                     bool dry_run) const {
  if (workspace_ && path == workspace_->root_path()) return workspace_;
  if (const auto existing = PinnedTree::pin(path); existing.code() != ENOENT) return existing;
  if (dry_run) return PinnedTree::pin(TRY(state_home("empty")));
  TRY(check_call(::mkdir(path.c_str(), 0755), printable(path)));
  return PinnedTree::pin(path);
}

Status HistoryRequests::pull(history::Operation& operation, const ctl::Pull& request) {
  const std::string folder = TRY(destination_of(request));
  const std::shared_ptr<PinnedTree> tree = TRY(pin_destination(folder, request.dry_run));
  const Rules rules = TRY(rules_of(folder).current_on_host());
  operation.problems.set_pull_command("hermitfs pull " + shell_word(mountpoint_) +
                                      (tree == workspace_ ? "" : " --to " + shell_word(folder)) +
                                      (request.at ? fmt::format(" --at {}", *request.at) : ""));
  history::Paths& paths = history_.paths();
  const std::optional<history::PlaceRecord> known = TRY(paths.find_place(folder));
  const history::PlaceRecord place = known ? *known : TRY(paths.add_place(folder, false));
  const bool is_trial = !known && request.dry_run;
  const std::optional<history::PlaceRecord> original = TRY(history_.workspace());
  Status pulled;
  if (original && !known) pulled = history::inherit_bases(history_, original->id, {place, tree});
  if (pulled) pulled = history::migrate_pulls(history_, state_folder_, place, is_trial);
  const history::PullOptions options{
      {{request.paths.begin(), request.paths.end()}, request.accepts_paths, request.accept_deletes},
      request.at};
  if (pulled) pulled = history::pull(operation, {place, tree, rules}, options);
  if (is_trial) TRY(paths.erase_place(place.id));
  return pulled;
}

Status HistoryRequests::push(history::Operation& operation, const ctl::Push& request) {
  const std::optional<history::PlaceRecord> place = TRY(history_.workspace());
  if (!workspace_ || !place) return no_workspace("there is no folder to push from");
  const Rules rules = TRY(rules_of(place->folder).current_on_host());
  return history::push(operation, {*place, workspace_, rules},
                       {.paths = {request.paths.begin(), request.paths.end()},
                        .accept_deletes = request.accept_deletes});
}

Result<history::Undone> HistoryRequests::undo(history::Operation& operation,
                                              const ctl::Undo& request,
                                              history::PathSet given_back) {
  operation.problems.set_pull_command(
      "hermitfs pull " + shell_word(workspace_ ? workspace_->root_path() : mountpoint_));
  for (const RelPath& path : given_back) operation.changes.emplace(path, "add");
  const auto rules = [this](const PinnedTree& tree) {
    return rules_of(tree.root_path()).current_on_host();
  };
  const history::Undone undone =
      TRY(history::undo(operation, {request.step,
                                    request.to,
                                    request.redo,
                                    {request.paths.begin(), request.paths.end()},
                                    std::move(given_back),
                                    rules,
                                    mountpoint_}));
  return undone;
}

Result<HistoryReport> HistoryRequests::finish(history::Operation& operation,
                                              const Status& outcome) {
  const history::StepInfo step = operation.step.info;
  const Result<int64_t> closed = history_.close(operation.step);
  TRY(outcome);
  TRY(closed);
  HistoryReport report{operation.problems.take_notices()};
  for (const auto& [path, verb] : operation.changes) {
    if (report.output.size() > kMaxChangeListSize) {
      report.notices.lines.emplace_back("the list of changes is too long, and was cut short");
      break;
    }
    report.output += fmt::format("{} {}\n", verb, printable(path.str()));
  }
  if (step.kind == history::StepKind::kUndo || step.kind == history::StepKind::kRedo) {
    const size_t count = operation.changes.size();
    report.notices.lines.push_back(fmt::format("{} back {} path{} of {}",
                                               operation.dry_run ? "would give" : "gave", count,
                                               count == 1 ? "" : "s", step.detail));
  }
  return report;
}

void HistoryRequests::add_status(nlohmann::json& report, const std::string& problem) const {
  const auto place = history_.workspace();
  const Result<size_t> pending = !place   ? place.error()
                                 : *place ? history_.paths().count_pending((*place)->id)
                                          : Result<size_t>(size_t{0});
  report["history"] = {{"steps", history_.steps().count().value_or(0)},
                       {"undo_steps", history_.steps().count_undoable().value_or(0)},
                       {"to_pull", pending.value_or(0)},
                       {"bytes", history_.tables().used_bytes().value_or(0)},
                       {"problem", pending ? problem : pending.error().message}};
}

}  // namespace hermitfs
