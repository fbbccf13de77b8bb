#include "sync/clerk.h"

#include <fmt/chrono.h>

#include "base/text.h"
#include "sync/conflict_name.h"
#include "sync/gate.h"

namespace hermitfs::sync {
namespace {

constexpr size_t kDigestTagLength = 12;

// What the sandbox did to a path, given what it has left there.
const char* verb_for(const Node& left) {
  return left.absent() ? "deleted" : left.is_file() ? "emptied" : "replaced";
}

}  // namespace

void Clerk::file(Plan& plan, const Policy& policy) {
  for (const Ledger::Line* line : std::exchange(plan.conflicts, {}))
    one_way_ ? copy_aside(*line, plan, policy) : set_aside(*line, plan, policy);
  for (const Ledger::Line* line : std::exchange(plan.waiting, {}))
    remarks_.set(line->first, remark_on_uncarried(*line, rules_).value());
  for (const auto& [path, remark] : plan.objections) remarks_.set(path, remark);
  for (const Ledger::Line* line : std::exchange(plan.kept, {})) {
    announce_kept(*line);
    close_agreed(*line);
  }
  for (const Ledger::Line* line : std::exchange(plan.agreed, {})) close_agreed(*line);
  for (const Ledger::Line* line : std::exchange(plan.foreign, {})) close_foreign(*line);
}

void Clerk::mark_held(const Ledger::Lines& removals, size_t files, uint64_t earlier) {
  const bool held = files > 0;
  remarks_.set_summary(held ? summarise_wipe(files, earlier) : "");
  for (const Ledger::Line* removal : removals) {
    const auto& [path, row] = *removal;
    if (held && has_parent(Role::kSandbox, path))
      remarks_.set(path,
                   {.topic = Remark::Topic::kHeld,
                    .reason = fmt::format("the sandbox {} it; `hermitfs {} --accept-deletes` "
                                          "does so on the host too",
                                          verb_for(row.now.sandbox), one_way_ ? "pull" : "sync"),
                    .unsettling = true,
                    .quiet = true});
    else
      remarks_.clear(path);
  }
}

std::string Clerk::summarise_wipe(size_t files, uint64_t earlier) const {
  return fmt::format(
      "held: the sandbox deleted or emptied {} file{}, {}most of the workspace; {}", files,
      files == 1 ? "" : "s", earlier > 0 ? fmt::format("which with {} before is ", earlier) : "",
      one_way_ ? "pull with --accept-deletes to do so in the copy too"
               : "`hermitfs sync --accept-deletes` does so on the host too, and `hermitfs undo` "
                 "gives them back to the sandbox");
}

void Clerk::close(const Ledger::Line& line, const Agreement& agreement,
                  std::optional<Remark> remark) {
  remark ? remarks_.set(line.first, std::move(*remark)) : remarks_.clear(line.first);
  ledger_.agree(line.first, agreement);
  ledger_.close(line);
}

void Clerk::close_agreed(const Ledger::Line& line) {
  const auto& [path, row] = line;
  std::optional<Remark> remark;
  // What else the destination of a copy holds is none of our business.
  if (!one_way_ || !row.now.sandbox.absent()) remark = remark_on_uncarried(line, rules_);
  if (!remark && row.now.host.carried() && is_conflict_name(path.name()))
    remark = {.topic = Remark::Topic::kConflict,
              .reason =
                  "the sandbox's version of a path that both sides changed; delete it once "
                  "it is merged",
              .quiet = true};
  const bool supplied =
      row.now.host.carried() && (row.agreed.supplied || row.content_changed(Role::kHost));
  close(line, {.nodes = row.now, .supplied = supplied}, std::move(remark));
}

void Clerk::close_foreign(const Ledger::Line& line) {
  std::optional<Remark> remark;
  if (!ledger_.at(line.first.parent()).agreed.foreign)
    remark = {Remark::Topic::kLeftAlone, "the sandbox had it before the first sync"};
  close(line, {.nodes = line.second.now, .foreign = true}, std::move(remark));
}

void Clerk::announce_kept(const Ledger::Line& line) {
  const bool on_host = line.second.now.host.is_folder();
  if (!has_parent(on_host ? Role::kSandbox : Role::kHost, line.first)) return;
  remarks_.announce(
      fmt::format("{}: the {} removed this folder, but it stays {} for what is not "
                  "synced in it",
                  printable(line.first.str()), on_host ? "sandbox" : "host",
                  on_host ? "on the host" : "in the sandbox"));
}

// The sandbox's version is renamed there. Later rounds then find two new paths, and carry each the
// usual way.
void Clerk::set_aside(const Ledger::Line& line, Plan& plan, const Policy& policy) {
  const auto& [path, row] = line;
  const Result<RelPath> aside = free_conflict_path(path);
  if (!aside) return remarks_.set(path, remark_on_failure(Role::kSandbox, aside.error()));
  Change change{.to = Role::kSandbox, .path = path, .expected = row.now.sandbox, .aside = *aside};
  if (auto objection = policy.objection(change)) return remarks_.set(path, std::move(*objection));
  plan.sandbox_removals.push_back(std::move(change));
  // Without a baseline, the gap that the rename leaves cannot be taken for a deletion.
  if (row.agreed.foreign)
    ledger_.agree(*aside, {.foreign = true});
  else
    ledger_.agree(path, {});
}

// The name comes from the content, so that the next pull finds the copy made.
void Clerk::copy_aside(const Ledger::Line& line, Plan& plan, const Policy& policy) {
  const auto& [path, row] = line;
  const Node& source = row.now.sandbox;
  Change change{.path = path, .expected = row.now.host, .source = source};
  if (auto objection = policy.objection(change)) return remarks_.set(path, std::move(*objection));
  const Result<RelPath> aside =
      conflict_path(path, source.digest.hex().substr(0, kDigestTagLength));
  const Node beside = aside ? ledger_.at(*aside).now.host : Node();
  if (source.is_file() && beside.same_content(source)) return;
  if (!source.is_file() || !aside || !beside.absent()) {
    return remarks_.set(path, {Remark::Topic::kConflict,
                               "the destination has something else there; move it away", true});
  }
  change.aside = *aside;
  plan.additions.host.push_back(std::move(change));
}

Result<RelPath> Clerk::free_conflict_path(const RelPath& path) const {
  const std::string time = fmt::format("{:%Y%m%d-%H%M%S}", fmt::gmtime(std::time(nullptr)));
  RelPath aside = TRY(conflict_path(path, time));
  for (int count = 2; ledger_.rows().contains(aside); ++count)
    aside = TRY(conflict_path(path, fmt::format("{}-{}", time, count)));
  return aside;
}

bool Clerk::has_parent(Role role, const RelPath& path) const {
  const RelPath parent = path.parent();
  return parent.is_root() || !ledger_.at(parent).now[role].absent();
}

}  // namespace hermitfs::sync
