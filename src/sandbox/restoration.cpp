#include "sandbox/restoration.h"

#include <fmt/format.h>

#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "git/kept_commits.h"
#include "policy/verdict.h"
#include "policy/workspace_rules.h"
#include "sandbox/locks.h"
#include "sandbox/saved_work.h"

namespace hermitfs {

using RestoreStage = SandboxRecord::RestoreStage;

Status check_restorable(const NamedHistory& history) {
  if (history.is_restorable) return {};
  return Error{ENOENT, fmt::format("no files of {} are recorded, so it cannot be restored; a "
                                   "sandbox has a history once it is mounted with --workspace",
                                   printable(history.source))};
}

bool is_followed(const NamedHistory& lost, const Settings& settings,
                 const std::optional<RestoreOrigin>& named) {
  if (!lost.is_restorable || *settings.attach_only) return false;
  if (named && named->history.id != lost.fork_of) return false;
  // On a shared machine, a missing folder may be a disk that is not mounted.
  if (settings.workspace->empty()) return !settings.backend->traits.shares_machine();
  return *settings.workspace == lost.workspace;
}

Result<Restoration::Outcome> Restoration::run(const std::optional<RestoreOrigin>& origin) {
  const bool is_due = record_.restore_stage != RestoreStage::kNone;
  if (!origin && !is_due) return Outcome::kNotRestored;
  // The files of a half-done restore in place are our own.
  if (!is_due || !record_.seeding) {
    const bool is_filled = TRY(holds_workspace(context_.link));
    // A machine that was made for this record, and never mounted, holds only its image's files.
    const bool is_unused = context_.settings.backend->traits.costs_money && record_.owned &&
                           record_.root_id == FileId() &&
                           record_.restore_stage != RestoreStage::kSent;
    if (is_filled && !is_unused) return leave_filled_root(origin);
    record_.seeding = is_unused && (is_filled || record_.seeding);
    if (origin) TRY(take_over(*origin));
  } else if (origin && !is_repeat(*origin)) {
    return Error{EAGAIN, fmt::format("the restore of {} from {} is unfinished; finish it by a "
                                     "mount without --restore, or start over with {}",
                                     printable(record_.source), printable(record_.restored_from),
                                     recreate_command(record_.source))};
  }
  const Result<bool> sent = send();
  if (!sent)
    return Error{sent.code(), fmt::format("{}. Mount again to finish the restore, or start afresh "
                                          "with {}",
                                          sent.error().message, recreate_command(record_.source))};
  if (*sent) return Outcome::kRestored;
  record_.restore_stage = RestoreStage::kDue;  // someone else has filled the root meanwhile
  return leave_filled_root(origin);
}

bool Restoration::is_repeat(const RestoreOrigin& origin) const {
  return origin.history.source == record_.restored_from ||
         origin.history.id == history_of(record_).value_or({}).fork_of;
}

Result<Restoration::Outcome> Restoration::leave_filled_root(
    const std::optional<RestoreOrigin>& origin) {
  const std::string source = printable(record_.source);
  const bool was_sent = record_.restore_stage == RestoreStage::kSent;
  if (record_.restore_stage == RestoreStage::kDue) {
    TRY(keep_history(record_, false)).announce(context_.notify);
    record_.restored_from.clear();
    TRY(store_stage(RestoreStage::kNone));
  }
  const bool is_repeated = origin && is_repeat(*origin);
  if (origin && origin->is_named && !is_repeated)
    return Error{EEXIST,
                 fmt::format("{} holds files already, and --restore never overwrites any; restore "
                             "to a new sandbox{}",
                             source,
                             record_.owned ? ", or first run " + recreate_command(record_.source)
                                           : ", or to a folder that is empty")};
  if (was_sent) {
    TRY(announce({}));
    return Outcome::kRestoredBefore;
  }
  if (is_repeated)
    context_.notify(fmt::format("{} was restored from {} before, and keeps the files that it has",
                                source, printable(origin->history.source)));
  else if (origin)
    context_.notify(
        fmt::format("the new {} holds files already, so the old one is not restored", source));
  return Outcome::kNotRestored;
}

Status Restoration::take_over(const RestoreOrigin& from) {
  const NamedHistory& origin = from.history;
  TRY(check_restorable(origin));
  if (const auto mountpoints = TRY(mountpoints_of(record_));
      record_.was_served() && mountpoints.size() > 1)
    return Error{EBUSY, printable(record_.source) + " is mounted; unmount it before a restore"};
  const std::string folder = TRY(record_.history_path());
  if (origin.folder != folder) {
    // An earlier attempt's copy is worth nothing, but the sandbox's own history is.
    const bool has_copy =
        record_.restore_stage != RestoreStage::kNone && record_.restored_from != record_.source;
    if (!has_copy) {
      TRY(keep_history(record_, false)).announce(context_.notify);
      TRY(keep_commits(record_, context_.notify));
    }
    TRY(store_stage(RestoreStage::kNone));
    TRY(history::copy_history(origin.folder, folder).within("cannot copy the history"));
    TRY(set_fork_of(folder, from.is_named ? origin.id : origin.fork_of));
  }
  const std::string state_folder = TRY(record_.state_folder());
  if (const Status copied = git::copy_for_restore(origin.state_folder, state_folder); !copied) {
    TRY(InterruptScope::check());
    context_.notify("the commits are not restored: " + copied.error().message);
  }
  record_.restored_from = origin.source;
  return store_stage(RestoreStage::kDue);
}

// False if the root holds files after all.
Result<bool> Restoration::send() {
  const auto history = TRY(open_history(record_, context_.history_quota, context_.notify));
  TRY(history->steps().close_abandoned());
  TRY(check_restorable(TRY(history_of(record_))));
  const std::string recorded = TRY(history->settings()).workspace;
  const std::string& given = *context_.settings.workspace;
  const std::string& folder = given.empty() ? recorded : given;
  // The history may lack the versions that its own workspace has.
  const std::shared_ptr<PinnedTree> workspace =
      PinnedTree::pin(recorded).value_or(PinnedTree::pin(folder).value_or(nullptr));
  const std::string rules_folder = path_exists(folder) ? folder : TRY(state_home("empty"));
  const Rules rules =
      TRY(WorkspaceRules(rules_folder, context_.link.welcome().root_is_home()).current_on_host());

  const bool is_remote = *context_.settings.mode == Mode::kRemote;
  history::RestoreGaps gaps;
  SeedOptions options{.workspace = rules_folder, .progress = context_.progress};
  options.send_tree = [&](sync::Sink& sink) -> Status {
    gaps = TRY(history::send_newest_tree(*history, workspace, rules, sink));
    if (record_.seeding) TRY(history->set_knowledge(history::HistorySettings::Knowledge::kSeed));
    // A mirror's turn comes with its first sync.
    if (is_remote) TRY(history::change_workspace(*history, folder, false));
    return store_stage(RestoreStage::kSent);
  };
  if (is_remote) record_.seeded_from = folder;
  Result<SeedReport> report = record_.seeding ? Error{EBUSY} : seed(context_.link, options);
  if (report.code() == EBUSY) {
    record_.seeding = true;
    TRY(store_stage(RestoreStage::kDue));
    options.placement = SeedOptions::Placement::kInPlace;
    report = seed(context_.link, options);
  }
  if (!TRY(std::move(report)).seeded) return false;
  record_.seeding = false;
  TRY(announce(gaps));
  return true;
}

Status Restoration::announce(const history::RestoreGaps& gaps) const {
  const Notify& notify = context_.notify;
  notify(fmt::format("restored {} as it was at {}", printable(record_.restored_from),
                     TRY(history_of(record_)).describe_step()));
  if (!gaps.lost.empty())
    notify(
        fmt::format("not restored, since the history has not kept their content: {}; the "
                    "workspace's files take their place where it has any",
                    name_some(gaps.lost)));
  if (!gaps.undeleted.empty())
    notify("the sandbox had deleted or moved these, and the workspace keeps them: " +
           name_some(gaps.undeleted));
  if (!gaps.left_out.empty())
    notify("not restored, since each side keeps its own: " + name_some(gaps.left_out));
  if (!gaps.outdated.empty())
    notify(
        "restored as last recorded, since the sandbox had ignored them or put something else in "
        "their place, so they may lack their latest changes: " +
        name_some(gaps.outdated));
  const std::string state_folder = TRY(record_.state_folder());
  const bool lacks_repository =
      gaps.had_repository && !git::has_repository_copy(state_folder).value_or(false);
  if (lacks_repository)
    notify("its git repository is not restored, since the host has no copy of it");
  if (gaps.lost.empty() && gaps.left_out.empty() && gaps.outdated.empty() && !lacks_repository)
    return {};
  std::string archive;
  for (const SavedWork& work : TRY(context_.registry.saved_work()))
    if (work.source == record_.restored_from) archive = work.path;
  if (!archive.empty()) notify("the latest archive of its work is " + printable(archive));
  return {};
}

Status Restoration::store_stage(RestoreStage stage) {
  record_.restore_stage = stage;
  return context_.registry.store(record_);
}

}  // namespace hermitfs
