#include "sync/plan_recorder.h"

#include <fmt/chrono.h>

#include "base/text.h"
#include "sync/conflict_name.h"
#include "sync/inbound_policy.h"

namespace hermitfs::sync {
namespace {

constexpr size_t kDigestTagLength = 12;

// What the sandbox did to a path, given what it has left there.
const char* verb_for(const Node& left) {
  return left.absent() ? "deleted" : left.is_file() ? "emptied" : "replaced";
}

}  // namespace

void PlanRecorder::file(Plan& plan, const Policy& policy) {
  for (const SyncState::Line* line : std::exchange(plan.conflicts, {}))
    one_way_ ? copy_aside(*line, plan, policy) : set_aside(*line, plan, policy);
  for (const SyncState::Line* line : std::exchange(plan.waiting, {}))
    problems_.set(line->first, problem_of_uncarried(*line, rules_).value());
  for (const auto& [path, problem] : plan.objections) problems_.set(path, problem);
  for (const SyncState::Line* line : std::exchange(plan.kept, {})) {
    announce_kept(*line);
    close_agreed(*line);
  }
  for (const SyncState::Line* line : std::exchange(plan.agreed, {})) close_agreed(*line);
  for (const SyncState::Line* line : std::exchange(plan.foreign, {})) close_foreign(*line);
}

void PlanRecorder::mark_held(const SyncState::Lines& removals, size_t files, uint64_t earlier) {
  const bool held = files > 0;
  problems_.set_summary(held ? summarise_wipe(files, earlier) : "");
  for (const SyncState::Line* removal : removals) {
    const auto& [path, row] = *removal;
    if (held && has_parent(Role::kSandbox, path))
      problems_.set(path,
                    {.topic = Problem::Topic::kHeld,
                     .reason = fmt::format("the sandbox {} it; `hermitfs {} --accept-deletes` "
                                           "does so on the host too",
                                           verb_for(row.now.sandbox), one_way_ ? "pull" : "sync"),
                     .unsettling = true,
                     .quiet = true});
    else
      problems_.clear(path);
  }
}

std::string PlanRecorder::summarise_wipe(size_t files, uint64_t earlier) const {
  return fmt::format(
      "held: the sandbox deleted or emptied {} file{}, {}most of the workspace; {}", files,
      files == 1 ? "" : "s", earlier > 0 ? fmt::format("which with {} before is ", earlier) : "",
      one_way_ ? "pull with --accept-deletes to do so in the copy too"
               : "`hermitfs sync --accept-deletes` does so on the host too, and `hermitfs undo` "
                 "gives them back to the sandbox");
}

void PlanRecorder::close(const SyncState::Line& line, const Agreement& agreement,
                         std::optional<Problem> problem) {
  problem ? problems_.set(line.first, std::move(*problem)) : problems_.clear(line.first);
  sync_state_.agree(line.first, agreement);
  sync_state_.close(line);
}

void PlanRecorder::close_agreed(const SyncState::Line& line) {
  const auto& [path, row] = line;
  std::optional<Problem> problem;
  // What else the destination of a copy holds is none of our business.
  if (!one_way_ || !row.now.sandbox.absent()) problem = problem_of_uncarried(line, rules_);
  if (!problem && row.now.host.carried() && is_conflict_name(path.name()))
    problem = {.topic = Problem::Topic::kConflict,
               .reason =
                   "the sandbox's version of a path that both sides changed; delete it once "
                   "it is merged",
               .quiet = true};
  const bool supplied =
      row.now.host.carried() && (row.agreed.supplied || row.content_changed(Role::kHost));
  close(line, {.nodes = row.now, .supplied = supplied}, std::move(problem));
}

void PlanRecorder::close_foreign(const SyncState::Line& line) {
  std::optional<Problem> problem;
  if (!sync_state_.at(line.first.parent()).agreed.foreign)
    problem = {Problem::Topic::kLeftAlone, "the sandbox had it before the first sync"};
  close(line, {.nodes = line.second.now, .foreign = true}, std::move(problem));
}

void PlanRecorder::announce_kept(const SyncState::Line& line) {
  const bool on_host = line.second.now.host.is_folder();
  if (!has_parent(on_host ? Role::kSandbox : Role::kHost, line.first)) return;
  problems_.announce(
      fmt::format("{}: the {} removed this folder, but it stays {} for what is not "
                  "synced in it",
                  printable(line.first.str()), on_host ? "sandbox" : "host",
                  on_host ? "on the host" : "in the sandbox"));
}

// The sandbox's version is renamed there. Later rounds then find two new paths, and carry each the
// usual way.
void PlanRecorder::set_aside(const SyncState::Line& line, Plan& plan, const Policy& policy) {
  const auto& [path, row] = line;
  const Result<RelPath> aside = free_conflict_path(path);
  if (!aside) return problems_.set(path, problem_of_failure(Role::kSandbox, aside.error()));
  Change change{.to = Role::kSandbox, .path = path, .expected = row.now.sandbox, .aside = *aside};
  if (auto objection = policy.objection(change)) return problems_.set(path, std::move(*objection));
  plan.sandbox_removals.push_back(std::move(change));
  // Without a baseline, the gap that the rename leaves cannot be taken for a deletion.
  if (row.agreed.foreign)
    sync_state_.agree(*aside, {.foreign = true});
  else
    sync_state_.agree(path, {});
}

// The name comes from the content, so that the next pull finds the copy made.
void PlanRecorder::copy_aside(const SyncState::Line& line, Plan& plan, const Policy& policy) {
  const auto& [path, row] = line;
  const Node& source = row.now.sandbox;
  Change change{.path = path, .expected = row.now.host, .source = source};
  if (auto objection = policy.objection(change)) return problems_.set(path, std::move(*objection));
  const Result<RelPath> aside =
      conflict_path(path, source.digest.hex().substr(0, kDigestTagLength));
  const Node beside = aside ? sync_state_.at(*aside).now.host : Node();
  if (source.is_file() && beside.same_content(source)) return;
  if (!source.is_file() || !aside || !beside.absent()) {
    return problems_.set(path, {Problem::Topic::kConflict,
                                "the destination has something else there; move it away", true});
  }
  change.aside = *aside;
  plan.additions.host.push_back(std::move(change));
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
