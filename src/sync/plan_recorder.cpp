#include "sync/plan_recorder.h"

#include <fmt/chrono.h>

#include "base/text.h"
#include "sync/conflict_name.h"
#include "sync/inbound_policy.h"

namespace hermitfs::sync {
namespace {

// What the sandbox did to a path, given what it has left there.
const char* verb_for(const Node& left) {
  return left.absent() ? "deleted" : left.is_file() ? "emptied" : "replaced";
}

// What to say of a path at which either side has something that is not syncable.
std::optional<Problem> problem_of_unsyncable(const Row& row, const Rules& rules) {
  const auto& [path, state] = row;
  const Role role = state.now.host.is_unsyncable() && !state.now.sandbox.is_unavailable()
                        ? Role::kHost
                        : Role::kSandbox;
  if (!state.now[role].is_unsyncable()) return std::nullopt;
  // Side files come and go with each connection, and their content crosses in the database.
  const Node& other = state.now[opposite(role)];
  if (state.now[role].kind == Kind::kSideFile && !other.is_syncable()) return std::nullopt;
  return problem_of_node(role, path, state.now[role], rules);
}

}  // namespace

Problem problem_of_node(Role role, const RelPath& path, const Node& node, const Rules& rules) {
  const auto left_out = [](std::string why) { return Problem{Problem::Topic::kLeftOut, why}; };
  switch (node.kind) {
    case Kind::kUnreadable:
      return {.topic = Problem::Topic::kFailed,
              .reason = os_error("it is unreadable " + place_of(role), node.error).message,
              .fails_sync = true};
    case Kind::kBusyDatabase:
      return {.topic = Problem::Topic::kFailed,
              .reason = "the database is in the middle of a transaction " + place_of(role) +
                        "; it crosses once that is committed or rolled back",
              .fails_sync = true};
    case Kind::kSideFile:
      return left_out("it is a side file of a database " + place_of(role));
    case Kind::kSpecial:
      return left_out("it is a FIFO, socket or device " + place_of(role));
    case Kind::kEscapingLink:
      return left_out(place_of(role) + ", " + leads_outside().message);
    case Kind::kTooLarge:
      return left_out("it is larger than 1 TiB " + place_of(role));
    default:
      Verdict verdict = rules.judge(path, Rules::type_of(node.mode));
      if (verdict.goes_up())  // so the rule is in the sandbox's own files
        verdict = {.crossing = Crossing::kExcluded,
                   .reason = static_cast<Reason>(node.error),
                   .depth = static_cast<uint16_t>(path.depth()),
                   .file = "a .gitignore in the sandbox"};
      return problem_of_verdict(path, verdict);
  }
}

void PlanRecorder::record(Plan& plan, const PlanOptions& options) {
  for (const Row* row : sync_state_.dirty()) forget_if_both_left(*row);
  for (const Row* row : std::exchange(plan.conflicts, {})) set_aside(*row, plan, options);
  for (const Row* row : std::exchange(plan.waiting, {}))
    problems_.set(row->first, problem_of_unsyncable(*row, rules_).value());
  for (const auto& [path, problem] : plan.vetoes) problems_.set(path, problem);
  for (const Row* row : std::exchange(plan.kept_folders, {})) {
    announce_kept(*row);
    record_no_change(*row);
  }
  for (const Row* row : std::exchange(plan.no_change, {})) record_no_change(*row);
  for (const Row* row : std::exchange(plan.left_alone, {})) record_left_alone(*row);
}

// The host has removed the entry, and the sandbox has another, which may be held for long. If the
// host's comes back meanwhile, it is new, and no removal in the sandbox applies to it.
void PlanRecorder::forget_if_both_left(const Row& row) {
  const auto& [path, state] = row;
  if (state.now.host.absent() && state.base.nodes.host.has_content() &&
      state.now.sandbox.is_syncable() && state.content_changed(Role::kSandbox))
    sync_state_.set_base(path, {.supplied = state.base.supplied});
}

void PlanRecorder::mark_held(const Rows& removals, size_t files, uint64_t earlier) {
  const bool held = files > 0;
  problems_.set_summary(held ? summarise_wipe(files, earlier) : "");
  for (const Row* removal : removals) {
    const auto& [path, state] = *removal;
    if (held && has_parent(Role::kSandbox, path))
      problems_.set(path,
                    {.topic = Problem::Topic::kHeld,
                     .reason = fmt::format("the sandbox {} it; `hermitfs sync --accept-deletes` "
                                           "does so on the host too",
                                           verb_for(state.now.sandbox)),
                     .fails_sync = true,
                     .quiet = true});
    else
      problems_.clear(path);
  }
}

std::string PlanRecorder::summarise_wipe(size_t files, uint64_t earlier) const {
  return fmt::format(
      "held: the sandbox deleted or emptied {}, {}most of the workspace; `hermitfs sync "
      "--accept-deletes` does so on the host too, and `hermitfs undo` gives them back to the "
      "sandbox",
      count_of(files, "file"), earlier > 0 ? fmt::format("which with {} before is ", earlier) : "");
}

void PlanRecorder::record_row(const Row& row, const BaselineEntry& entry,
                              std::optional<Problem> problem) {
  problem ? problems_.set(row.first, std::move(*problem)) : problems_.clear(row.first);
  sync_state_.set_base(row.first, entry);
  sync_state_.mark_clean(row);
}

void PlanRecorder::record_no_change(const Row& row) {
  const auto& [path, state] = row;
  std::optional<Problem> problem = problem_of_unsyncable(row, rules_);
  if (!problem && state.now.host.is_syncable() && is_conflict_name(path.name()))
    problem = {.topic = Problem::Topic::kConflict,
               .reason =
                   "the sandbox's version of a path that both sides changed; delete it once "
                   "it is merged",
               .quiet = true};
  const bool supplied =
      state.now.host.is_syncable() && (state.base.supplied || state.content_changed(Role::kHost));
  record_row(row, {.nodes = state.now, .supplied = supplied}, std::move(problem));
}

void PlanRecorder::record_left_alone(const Row& row) {
  std::optional<Problem> problem;
  if (!sync_state_.at(row.first.parent()).base.left_alone)
    problem = {Problem::Topic::kLeftAlone,
               "the sandbox had it before the first sync; `pull -- PATH` or --adopt brings it"};
  record_row(row, {.nodes = row.second.now, .left_alone = true}, std::move(problem));
}

void PlanRecorder::announce_kept(const Row& row) {
  const bool on_host = row.second.now.host.is_folder();
  if (!has_parent(on_host ? Role::kSandbox : Role::kHost, row.first)) return;
  problems_.announce(
      fmt::format("{}: the {} removed this folder, but it stays {} for what is not "
                  "synced in it",
                  printable(row.first.str()), on_host ? "sandbox" : "host",
                  place_of(on_host ? Role::kHost : Role::kSandbox)));
}

// Resolves a conflict by renaming the sandbox's version there. Later rounds then find two
// new paths, and sync each as usual.
void PlanRecorder::set_aside(const Row& row, Plan& plan, const PlanOptions& options) {
  const auto& [path, state] = row;
  const Result<RelPath> aside = free_conflict_path(path);
  if (!aside) return problems_.set(path, problem_of_failure(Role::kSandbox, aside.error()));
  Change change{.to = Role::kSandbox, .path = path, .expected = state.now.sandbox, .aside = *aside};
  if (auto veto = options.veto(change)) return problems_.set(path, std::move(*veto));
  plan.sandbox_removals.push_back(std::move(change));
  // Without a baseline, the gap that the rename leaves cannot be taken for a deletion.
  if (state.base.left_alone)
    sync_state_.set_base(*aside, {.left_alone = true});
  else
    sync_state_.set_base(path, {});
}

Result<RelPath> PlanRecorder::free_conflict_path(const RelPath& path) const {
  const std::string time = fmt::format("{:%Y%m%d-%H%M%S}", fmt::gmtime(std::time(nullptr)));
  RelPath aside = TRY(conflict_path(path, time));
  for (int count = 2; sync_state_.rows().contains(aside); ++count)
    aside = TRY(conflict_path(path, fmt::format("{}-{}", time, count)));
  return aside;
}

bool PlanRecorder::has_parent(Role role, const RelPath& path) const {
  const RelPath parent = path.parent();
  return parent.is_root() || !sync_state_.at(parent).now[role].absent();
}

}  // namespace hermitfs::sync
