// The part of the Engine that plans and applies changes, in rounds, once both sides are scanned.

#include <set>

#include "base/text.h"
#include "sync/engine.h"
#include "sync/recovery.h"

namespace hermitfs::sync {
namespace {

// A conflict takes three rounds, and so does a change that keeps meeting a race.
constexpr int kMaxRounds = 8;
// Plans are made in parts, to bound what is in memory and what a crash has to find again.
constexpr size_t kMinPlanLimit = 8192;
constexpr size_t kPlanParts = 16;
constexpr size_t kMaxRehashes = 256;

}  // namespace

Status Engine::run_rounds(Pass pass, const Barrier& barrier) {
  for (int round = 0;;) {
    // The reply that is awaited will wake the background again.
    if (pass == Pass::kBackground && peer_.is_busy()) return {};
    TRY(read_reports(Role::kSandbox));
    TRY(rehash_stale(pass == Pass::kBackground ? ScanMode::kBackground : barrier.rescan()));
    history_.commit(&sync_state_, rules_);
    if (pass == Pass::kBackground && !must_plan_) return {};

    TRY(dispatcher_.cancel_stale());
    const PlanOptions planning = plan_options(
        pass, barrier, std::max(kMinPlanLimit, sync_state_.dirty().size() / kPlanParts));
    Plan plan = TRY(make_plan(planning));
    const bool leaves_some = std::ranges::any_of(plan.vetoes, [](const auto& entry) {
      return entry.second.topic == Problem::Topic::kOnItsWay;
    });
    tell_listener(plan);
    plan_recorder_.record(plan, planning);
    dispatcher_.prune_failures();
    TRY(save());
    const Next next = TRY(execute(std::move(plan), pass, barrier, round + 1 == kMaxRounds));
    must_plan_ = next != Next::kNothing || pass == Pass::kPush || leaves_some;
    needs_push_ |= leaves_some;
    if (pass == Pass::kBackground || next == Next::kNothing) return save();
    if (pass == Pass::kPush && next == Next::kOutcomes) return {};
    if (next != Next::kRestOfPlan && ++round == kMaxRounds) return report_unfinished();
  }
}

std::set<RelPath> Engine::refused_within(const RelPath& folder) const {
  std::set<RelPath> refused;
  for (const Row* row : sync_state_.dirty()) {
    const auto& [path, state] = *row;
    if (folder.contains(path) && state.now.host.is_file() && state.content_changed(Role::kHost) &&
        dispatcher_.is_blocked(path))
      refused.insert(path);
  }
  return refused;
}

std::vector<RelPath> Engine::specials_within(const RelPath& folder) const {
  std::vector<RelPath> found;
  const auto& rows = sync_state_.rows();
  for (auto row = rows.lower_bound(folder); row != rows.end() && folder.contains(row->first); ++row)
    if (const Kind kind = row->second.now.host.kind;
        kind == Kind::kSpecial || kind == Kind::kEscapingLink)
      found.push_back(row->first);
  return found;
}

void Engine::on_planned(RowListener listener) {
  on_planned_ = std::move(listener);
  must_tell_all_ = true;
  tell_listener(reconcile(sync_state_, plan_options(Pass::kBackground, {})));
}

void Engine::tell_listener(const Plan& plan) {
  if (!on_planned_) return;
  const std::set<const Row*> kept(plan.kept_folders.begin(), plan.kept_folders.end());
  const auto tell = [&](const Row& row) {
    const auto veto = plan.vetoes.find(row.first);
    const bool is_held = veto != plan.vetoes.end() && veto->second.topic == Problem::Topic::kHeld;
    on_planned_(rules_, row, is_held || kept.contains(&row));
  };
  if (std::exchange(must_tell_all_, false)) {
    for (const Row& row : sync_state_.rows()) tell(row);
  } else if (plan.partial) {  // the other rows stay dirty, for a later part
    for (const Rows* rows : {&plan.no_change, &plan.kept_folders, &plan.left_alone})
      for (const Row* row : *rows) tell(*row);
  } else {
    for (const Row* row : sync_state_.dirty()) tell(*row);
  }
}

Status Engine::report_unfinished() {
  TRY(read_reports(Role::kSandbox));
  std::string line = "some paths kept changing while they were synced, and are still pending";
  if (!dispatcher_.raced().empty())
    line += ", such as " + printable(dispatcher_.raced().front().str());
  problems_.announce(std::move(line), true);
  return save();
}

Status Engine::rehash_stale(ScanMode scan_mode) {
  std::vector<RelPath> stale = dispatcher_.take_stale(Role::kSandbox);
  if (stale.empty()) return {};
  stale.resize(std::min(stale.size(), kMaxRehashes));
  TRY(peer_.scan(scan_mode, std::move(stale)));
  TRY(scan_host(scan_mode));
  return read_reports(Role::kSandbox);
}

Result<Plan> Engine::make_plan(const PlanOptions& plan_options) {
  Plan plan = reconcile(sync_state_, plan_options);
  Rows fresh = plan.conflicts;
  std::erase_if(fresh, [&](const Row* row) { return dispatcher_.is_blocked(row->first); });
  if (TRY(resolve_prefixes(fresh, sync_state_, {&host_, &peer_})))
    return reconcile(sync_state_, plan_options);
  return plan;
}

PlanOptions Engine::plan_options(Pass pass, const Barrier& barrier, size_t limit) const {
  return {.changes_host = pass != Pass::kPush,
          .limit = limit,
          .veto = [this, barrier](const Change& change) { return veto(change, barrier); }};
}

std::optional<Problem> Engine::veto(const Change& change, const Barrier& barrier) const {
  if (change.to == Role::kHost) {
    if (options_.read_only) return Problem{Problem::Topic::kHeld, "the mount is read-only"};
    if (std::optional<Problem> problem = inbound_.veto(change)) return problem;
  }
  if (std::optional<Problem> problem = dispatcher_.veto(change)) return problem;
  if (!barrier.command_mark || !dispatcher_.is_bulk(change)) return std::nullopt;
  const auto found = large_files_.find(change.path);
  if (change.to == Role::kHost && found != large_files_.end() &&
      found->second > *barrier.command_mark)
    return std::nullopt;
  return Problem{Problem::Topic::kOnItsWay,
                 "it is large, and is copied in the background; `hermitfs sync` waits for it",
                 true};
}

Result<Engine::Next> Engine::execute(Plan plan, Pass pass, const Barrier& barrier,
                                     bool last_round) {
  std::vector<Change>& up = plan.additions.sandbox;
  std::vector<Change>& down = plan.additions.host;
  std::ranges::move(std::exchange(plan.sandbox_removals, {}), std::back_inserter(up));
  const size_t movable =
      up.size() + down.size() + plan.host_removals.size() + plan.deferred +
      std::ranges::count_if(plan.vetoes, [](auto& entry) { return entry.second.fails_sync; });
  stuck_ =
      plan.partial ? 0 : sync_state_.dirty().size() - std::min(movable, sync_state_.dirty().size());
  update_counters();

  // Deletions go last, once it is known which of them are only moves. But they do not wait for ever
  // behind a file that keeps changing.
  Rows allowed;
  if (!plan.partial && (down.empty() || last_round)) {
    if (pass == Pass::kBackground)
      allowed = wipe_guard_.allowed_early(plan.host_removals);
    else if (pass == Pass::kBarrier && may_remove(plan.host_removals, barrier.accept_deletes))
      allowed = std::move(plan.host_removals);
  }
  std::span<const Row* const> removals = allowed;
  needs_push_ = plan.partial;
  if (up.empty() && down.empty() && removals.empty()) return Next::kNothing;

  const auto steers = [](const RelPath& path) { return steers_rules(path.name()); };
  const bool changes_rules = std::ranges::any_of(up, steers, &Change::path) ||
                             std::ranges::any_of(down, steers, &Change::path) ||
                             std::ranges::any_of(removals, steers, &Row::first);
  const bool plain = TRY(send(Role::kSandbox, std::move(up), barrier.progress));
  needs_push_ |= !plain;
  TRY(apply_to_host(std::move(down), barrier.progress));
  while (!removals.empty()) {
    const auto part = removals.first(std::min(removals.size(), kMinPlanLimit));
    removals = removals.subspan(part.size());
    TRY(save());
    TRY(apply_to_host(removals_from_host(part), barrier.progress));
  }
  // A .gitignore that has crossed changes what both sides list. The background scans by itself.
  if (changes_rules && pass == Pass::kBarrier) {
    TRY(peer_.scan(barrier.rescan(), {}));
    TRY(scan_host(barrier.rescan()));
  }
  return plan.partial ? Next::kRestOfPlan : plain ? Next::kOutcomes : Next::kAnotherRound;
}

// A full disk must not stop a change that would make room. The next save() reports it.
Result<bool> Engine::send(Role to, std::vector<Change> changes, const OnProgress& progress) {
  std::ignore = baseline_->add_intents(changes);
  return dispatcher_.send(to, std::move(changes), progress);
}

Status Engine::apply_to_host(std::vector<Change> changes, const OnProgress& progress) {
  TRY(send(Role::kHost, std::move(changes), progress));
  return read_reports(Role::kHost);
}

bool Engine::may_remove(const Rows& removals, bool accepted) {
  const bool allowed = wipe_guard_.allows(removals, accepted);
  plan_recorder_.mark_held(removals, allowed ? 0 : wipe_guard_.held_files(),
                           wipe_guard_.state().lost);
  return allowed;
}

}  // namespace hermitfs::sync
