#include "sync/engine.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>

#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "sync/flush.h"
#include "sync/recovery.h"
#include "sync/undo.h"

namespace hermitfs::sync {
namespace {

constexpr int kMostRestarts = 20;
// A conflict takes three rounds, and a change that is raced as many.
constexpr int kMostRounds = 8;
// Plans are made in parts, to bound what is in memory and what a crash has to find again.
constexpr size_t kLeastPlanLimit = 8192;
constexpr size_t kPlanParts = 16;
constexpr size_t kMostDoubts = 256;
// An editor that saves .hermitignore leaves it empty or missing for a moment, in which nothing may
// go up.
constexpr auto kRulesSettleTime = 500ms;
// What a report counts for at least, towards the end of a listing that has none.
constexpr uint64_t kLeastReportWeight = 1 << 20;

Result<UniqueFd> lock_state(const std::string& folder) {
  TRY(make_private_folder(folder));
  const std::string path = folder + "/lock";
  UniqueFd lock = TRY(own_fd(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600), path));
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  return Error{EBUSY, "another hermitfs is syncing with this sandbox; unmount it or let it end"};
}

Error listing_too_long() {
  return {EFBIG,
          "the sandbox lists more paths than the limit of about two million; delete some there, or "
          "name their folder in .hermitignore"};
}

Depth depth_of(const Engine::Barrier& barrier) {
  return barrier.command_mark ? Depth::kCommand : Depth::kBarrier;
}

Meter running_totals(Meter meter) {
  return [meter = std::move(meter), files = uint64_t{0}, bytes = uint64_t{0}](
             uint64_t more_files, uint64_t more_bytes) mutable {
    meter(files += more_files, bytes += more_bytes);
  };
}

}  // namespace

Result<std::unique_ptr<Engine>> Engine::open(EngineOptions options, Peer& peer) {
  const std::string folder = options.state_folder;
  UniqueFd lock = TRY(lock_state(folder));
  auto rule_source =
      std::make_unique<WorkspaceRules>(options.host->root_path(), options.root_is_home);
  Rules rules = TRY(rule_source->current());
  std::unique_ptr<UndoLog> undo_log;
  if (!options.one_way) undo_log = TRY(UndoLog::open(folder + "/undo", options.undo_quota));

  std::unique_ptr<Engine> engine(new Engine(std::move(options), peer, std::move(rule_source),
                                            std::move(rules), std::move(undo_log)));
  engine->state_lock_ = std::move(lock);
  TRY(engine->open_baseline());
  return engine;
}

Status Engine::open_baseline() {
  const std::string path = options_.state_folder + "/baseline.db";
  Result<Baseline> opened = Baseline::open(path, sync_state_);
  if (opened.code() == kDamaged) {
    problems_.announce(fmt::format(
        "the record of what was synced was damaged, and is now {}. This is a first sync again: "
        "nothing is deleted, and {}",
        printable(TRY(Database::set_aside(path))),
        options_.one_way ? "a file that differs arrives as a conflict copy"
                         : "what the sandbox has beyond the host's files stays there, left alone"));
    sync_state_ = SyncState();
    opened = Baseline::open(path, sync_state_);
  }
  if (!opened) return opened.error();
  Baseline& baseline = baseline_.emplace(std::move(*opened));
  identity_ = baseline.header().identity;
  boots_ = baseline.header().boots;
  has_old_digests_ = !identity_.empty() && !baseline.header().has_new_digests;
  wipe_guard_.resume({baseline.header().holding_deletions, baseline.header().lost_files});
  checkpointer_.emplace(Both<Side*>{&host_, &peer_}, baseline,
                        TRY(PinnedTree::pin(options_.state_folder)), undo_log_.get());
  return {};
}

Engine::Engine(EngineOptions options, Peer& peer, std::unique_ptr<WorkspaceRules> rule_source,
               Rules rules, std::unique_ptr<UndoLog> undo_log)
    : options_(std::move(options)),
      peer_(peer),
      rule_source_(std::move(rule_source)),
      rules_(std::move(rules)),
      undo_log_(std::move(undo_log)),
      inbound_(*options_.host, sync_state_, rules_, undo_log_.get()),
      host_(options_.host, rules_, options_.state_folder + "/digests", &inbound_),
      wipe_guard_(sync_state_, options_.one_way),
      dispatcher_({&host_, &peer_}, sync_state_, problems_, options_.is_wanted),
      recorder_(sync_state_, problems_, rules_, options_.one_way) {}

void Engine::set_root_is_home(bool is_home) {
  rule_source_ = std::make_unique<WorkspaceRules>(options_.host->root_path(), is_home);
}

Status Engine::watch_host(Depth depth) {
  Status looked = look_at_host(depth);
  publish();
  return looked;
}

Status Engine::flow() {
  if (new_rules_) return {};
  return run([this]() -> Status {
    if (!peer_.is_open()) TRY(open_session());
    if (peer_.is_dirty()) TRY(peer_.look(Depth::kQuiet, {}));
    if (checkpointer_) TRY(checkpointer_->advance());
    return rounds(Pass::kFlow, {});
  });
}

std::optional<Clock::time_point> Engine::due() const {
  std::optional<Clock::time_point> due = host_.index().due();
  const auto no_later_than = [&](std::optional<Clock::time_point> time) {
    if (time) due = std::min(*time, due.value_or(*time));
  };
  if (new_rules_) {
    no_later_than(new_rules_->second);
  } else if (peer_.is_open()) {
    if (must_plan_ && !peer_.is_busy()) no_later_than(Clock::now());
    if (checkpointer_) no_later_than(checkpointer_->due());
  }
  return due;
}

Status Engine::push() {
  host_news_ |= dispatcher_.forgive(Role::kSandbox);
  return run([this]() -> Status {
    TRY(look_at_host(Depth::kCommand));
    if (!peer_.is_open()) TRY(open_session());
    return host_news_ ? rounds(Pass::kPush, {}) : Status();
  });
}

Status Engine::deliver() {
  return run([this]() -> Status {
    TRY(push());
    return absorb(Role::kSandbox);
  });
}

Status Engine::settle(Barrier barrier) {
  if (barrier.meter) barrier.meter = running_totals(std::move(barrier.meter));
  const bool thorough = barrier.depth == Depth::kThorough;
  if (thorough)
    dispatcher_.forgive_all();
  else
    dispatcher_.forgive(Role::kHost);
  return run([&]() -> Status {
    // The two sides look at the same time.
    if (peer_.is_open() && barrier.depth != Depth::kNone) TRY(peer_.look(barrier.depth, {}));
    if (identity_.empty() && !options_.one_way) TRY(seed_while_scanning(barrier));
    TRY(look_at_host(thorough ? Depth::kThorough : depth_of(barrier)));
    if (!peer_.is_open()) TRY(open_session());
    return rounds(Pass::kBarrier, barrier);
  });
}

Status Engine::finish() {
  if (!baseline_ || !checkpointer_) return {};
  return run([this]() -> Status {
    TRY(save());
    if (baseline_->has_journal() && !peer_.is_open()) TRY(open_session());
    TRY(checkpointer_->finish());
    boots_ = {};
    return save();
  });
}

// A plan from half a scan takes the rest of the host's tree to be absent. That does no harm where
// there is no baseline and the sandbox has none of the host's folders.
Status Engine::seed_while_scanning(const Barrier& barrier) {
  TRY(look_at_host(Depth::kPartial));
  if (!peer_.is_open()) TRY(open_session());
  if (std::ranges::any_of(sync_state_.rows(), [](const SyncState::Line& line) {
        return line.second.now.sandbox.is_folder() && !line.second.now.host.absent();
      }))
    return {};
  while (!host_.index().is_whole() && peer_.is_open()) {
    TRY(rounds(Pass::kPush, barrier));
    TRY(save());
    TRY(look_at_host(Depth::kPartial));
  }
  return {};
}

Status Engine::preview(bool accept_deletes) {
  checkpointer_.reset();
  baseline_.reset();
  TRY(run([this]() -> Status {
    TRY(host_.look(Depth::kThorough, {}));
    TRY(absorb(Role::kHost));
    return open_session();
  }));
  const Policy everything = policy(Pass::kBarrier, {});
  Plan plan = reconcile(sync_state_, everything);
  recorder_.file(plan, everything);
  for (const Change& change : plan.additions.host) sync_state_.note_arrival(change.path);
  std::ranges::for_each(plan.additions.host, on_pull_);
  if (may_remove(plan.host_removals, accept_deletes))
    std::ranges::for_each(removals_from_host(plan.host_removals, options_.one_way), on_pull_);
  return {};
}

Result<size_t> Engine::undo() {
  TRY(look_at_host(Depth::kBarrier));
  // Every command since a hold has advised an undo, so that must not take back their own work.
  const bool hold_is_earlier = wipe_guard_.state().holding && !TRY(latest_step_held(*undo_log_));
  const Result<Undone> undone = hold_is_earlier ? Undone{.held_deletions = true}
                                                : undo_latest(*undo_log_, host_.index(), problems_);
  TRY(absorb(Role::kHost));
  const Undone done = TRY(undone);
  size_t paths = done.paths;
  wipe_guard_.credit(done.recovered);
  if (done.held_deletions && wipe_guard_.state().holding) {
    // They then seem new on the host, and go up again.
    for (const SyncState::Line* held :
         reconcile(sync_state_, policy(Pass::kBarrier, {})).host_removals) {
      sync_state_.agree(held->first, {.nodes = {.sandbox = held->second.now.sandbox}});
      ++paths;
    }
    may_remove({}, false);
    host_news_ = must_plan_ = true;
  }
  TRY(save());
  publish();
  // A step that only held deletions has nothing to give back once they are settled.
  if (paths == 0 && !done.had_changes) return undo();
  return paths;
}

Status Engine::run(const std::function<Status()>& pass) {
  Status status;
  for (int restarts = 0; restarts <= kMostRestarts; ++restarts) {
    status = pass();
    if (status) break;
    host_news_ = must_plan_ = true;
    if (status.code() == kPaused) {
      if (absorb(Role::kHost)) std::ignore = save();
      break;
    }
    peer_.close();
    drop_unfinished();
    if (absorb(Role::kHost)) dispatcher_.settle_by_looking(Role::kHost);
    std::ignore = save();
    if (status.code() != ECONNRESET && status.code() != ESTALE) break;
  }
  if (!host_news_) peer_.caught_up();
  dispatcher_.announce_split_links();
  publish();
  return status;
}

void Engine::drop_unfinished() {
  host_.abandon();
  dispatcher_.forget_paused();
  if (checkpointer_) checkpointer_->abandon();
}

void Engine::publish() {
  pending_ = sync_state_.open().size() - std::min(stuck_, sync_state_.open().size());
  if (undo_log_) undo_depth_ = undo_log_->depth();
}

Status Engine::look_at_host(Depth depth) {
  TRY(host_.look(depth, dispatcher_.take_doubts(Role::kHost)));
  // Read after the scan, so that a file is judged by a line that was written before it.
  const Rules latest = TRY(rule_source_->current());
  if (latest.source() != rules_.source()) {
    if (!new_rules_ || new_rules_->first != latest.source())
      new_rules_ = {latest.source(), Clock::now() + kRulesSettleTime};
    if (depth == Depth::kQuiet && Clock::now() < new_rules_->second) return {};
    rules_ = latest;
    peer_.close();
    dispatcher_.forgive_all();
    host_.index().set_rules(rules_);
    TRY(host_.look(depth, {}));
  }
  new_rules_.reset();
  host_.reclaim_drafts();
  return absorb(Role::kHost);
}

Status Engine::open_session() {
  drop_unfinished();
  const FileId& own = options_.host->root_id();
  const std::string identity = fmt::format("{} {} {}", TRY(peer_.meet()), own.inode, own.birth_ns);
  if (identity != identity_) TRY(forget_sandbox());

  const Summary believed = sync_state_.summarise_sandbox();
  const Peer::Opening opening = TRY(peer_.open(rules_.source(), believed));
  dispatcher_.clock_gap().measure(opening.least_gap_ns, opening.most_gap_ns);
  sync_state_.drop_stale(believed, opening.actual);
  TRY(absorb(Role::kSandbox));
  dispatcher_.settle_by_looking(Role::kSandbox);
  host_news_ = must_plan_ = true;
  const Both<std::string> boots{boot_of(*options_.host), opening.boot};
  if (identity == identity_) return recover(boots);

  // The identity is stored with these marks or not at all, and before anything is sent.
  if (!options_.one_way) {
    for (const auto& [path, row] : sync_state_.rows())
      if (!row.now.sandbox.absent())
        sync_state_.agree(path, {.nodes = {.sandbox = row.now.sandbox}, .foreign = true});
  }
  identity_ = identity;
  boots_ = boots;
  return save();
}

Status Engine::recover(const Both<std::string>& boots) {
  if (std::exchange(has_old_digests_, false)) renew_digests(sync_state_);
  const auto crashed = [&](Role role) {
    return !boots_[role].empty() && boots_[role] != boots[role];
  };
  const Both<bool> sides{crashed(Role::kHost), crashed(Role::kSandbox)};
  if (baseline_ && (sides.host || sides.sandbox)) {
    TRY(save());
    if (const size_t paths =
            TRY(distrust_unflushed(sync_state_, *baseline_, sides, {&host_, &peer_}));
        paths > 0)
      problems_.announce(fmt::format(
          "{} went down before {} synced path{} had reached the disk; the other side's version "
          "comes back, or both are kept",
          sides.host ? "the host" : "the sandbox", paths, paths == 1 ? "" : "s"));
  }
  boots_ = boots;
  return save();
}

Status Engine::forget_sandbox() {
  if (!identity_.empty() && !options_.one_way)
    problems_.announce(
        "the workspace's folder is a new one, in the sandbox or on the host: the sandbox is seeded "
        "again, and nothing that it holds now comes down");
  identity_.clear();
  sync_state_.forget_sandbox();
  dispatcher_.forget();
  may_remove({}, true);
  return save();
}

Status Engine::absorb(Role role) {
  Side& side = role == Role::kHost ? static_cast<Side&>(host_) : peer_;
  const uint64_t limit = std::max(options_.listing_limit, sync_state_.weight());
  uint64_t heard = 0;
  while (std::optional<Report> report = TRY(side.next_report())) {
    uint64_t weight = 0;
    for (const Finding& finding : report->findings) weight += SyncState::weight_of(finding.path);
    heard += report->more ? std::max(weight, kLeastReportWeight) : weight;
    TRY(take_in(role, std::move(*report)));
    if (role == Role::kSandbox && (sync_state_.weight() > limit || heard > 2 * limit)) {
      sync_state_.revert_sandbox();
      return listing_too_long();
    }
  }
  return {};
}

Status Engine::take_in(Role role, Report report) {
  for (const Outcome& outcome : report.outcomes) {
    TRY(dispatcher_.book(role, outcome));
    host_news_ |= role == Role::kSandbox && outcome.code == kRaced;
  }
  must_plan_ |= !report.outcomes.empty() || !report.findings.empty();
  for (Finding& finding : report.findings) take_in(role, std::move(finding));
  for (const RelPath& path : report.postponed)
    problems_.announce(
        fmt::format("on its way: {}: a program {} keeps writing to it, so the other side has an "
                    "earlier version",
                    printable(path.str()), place_of(role)));
  return {};
}

void Engine::take_in(Role role, Finding finding) {
  const auto& [path, node, content, open_for_writing] = finding;
  if (role == Role::kHost)
    host_news_ |= node.carried() || sync_state_.at(path).now.host.carried();
  else if (node.size >= kLargeFile)
    large_files_[path] = ++large_findings_;
  else
    large_files_.erase(path);
  if (!open_for_writing && dispatcher_.forgive_in_use(role, path)) host_news_ = true;
  sync_state_.observe(role, path, node);
  if (finding.content) dispatcher_.stock(std::move(*finding.content));
}

Status Engine::rounds(Pass pass, const Barrier& barrier) {
  for (int round = 0;;) {
    // The reply that it waits for will call the background again.
    if (pass == Pass::kFlow && peer_.is_busy()) return {};
    TRY(absorb(Role::kSandbox));
    TRY(resolve_doubts(pass == Pass::kFlow ? Depth::kQuiet : depth_of(barrier)));
    if (pass == Pass::kFlow && !must_plan_) return {};

    TRY(dispatcher_.cancel_stale());
    const Policy bounds =
        policy(pass, barrier, std::max(kLeastPlanLimit, sync_state_.open().size() / kPlanParts));
    Plan plan = TRY(make_plan(bounds));
    const bool leaves_some = std::ranges::any_of(plan.objections, [](const auto& objection) {
      return objection.second.topic == Problem::Topic::kOnItsWay;
    });
    recorder_.file(plan, bounds);
    dispatcher_.forgive_vanished();
    // A seed's new paths depend on nothing that is unsaved, and the agent should not wait for it.
    if (host_.index().is_whole() || !plan.sandbox_removals.empty()) TRY(save());
    const Next next = TRY(carry_out(std::move(plan), pass, barrier, round + 1 == kMostRounds));
    must_plan_ = next != Next::kNothing || pass == Pass::kPush || leaves_some;
    host_news_ |= leaves_some;
    if (pass == Pass::kFlow || next == Next::kNothing) return save();
    if (pass == Pass::kPush && next == Next::kOutcomes) return {};
    if (next != Next::kRestOfPlan && ++round == kMostRounds) return give_up();
  }
}

Status Engine::give_up() {
  TRY(absorb(Role::kSandbox));
  std::string line = "some paths kept changing while they were synced, and are still pending";
  if (!dispatcher_.raced().empty())
    line += ", such as " + printable(dispatcher_.raced().front().str());
  problems_.announce(std::move(line), true);
  return save();
}

Status Engine::resolve_doubts(Depth depth) {
  std::vector<RelPath> doubts = dispatcher_.take_doubts(Role::kSandbox);
  if (doubts.empty()) return {};
  doubts.resize(std::min(doubts.size(), kMostDoubts));
  TRY(peer_.look(depth, std::move(doubts)));
  TRY(look_at_host(depth));
  return absorb(Role::kSandbox);
}

Result<Plan> Engine::make_plan(const Policy& policy) {
  Plan plan = reconcile(sync_state_, policy);
  if (options_.one_way) return plan;
  SyncState::Lines fresh = plan.conflicts;
  std::erase_if(fresh,
                [&](const SyncState::Line* line) { return dispatcher_.is_blocked(line->first); });
  if (TRY(resolve_prefixes(fresh, sync_state_, {&host_, &peer_})))
    return reconcile(sync_state_, policy);
  return plan;
}

Policy Engine::policy(Pass pass, const Barrier& barrier, size_t limit) const {
  return {
      .one_way = options_.one_way,
      .changes_host = pass != Pass::kPush,
      .limit = limit,
      .objection = [this, barrier](const Change& change) { return objection(change, barrier); }};
}

std::optional<Problem> Engine::objection(const Change& change, const Barrier& barrier) const {
  if (change.to == Role::kHost) {
    if (options_.read_only) return Problem{Problem::Topic::kHeld, "the mount is read-only"};
    if (std::optional<Problem> problem = inbound_.objection(change)) return problem;
  }
  if (std::optional<Problem> problem = dispatcher_.objection(change)) return problem;
  if (!barrier.command_mark || !dispatcher_.is_bulk(change)) return std::nullopt;
  const auto found = large_files_.find(change.path);
  if (change.to == Role::kHost && found != large_files_.end() &&
      found->second > *barrier.command_mark)
    return std::nullopt;
  return Problem{Problem::Topic::kOnItsWay,
                 "it is large, and is copied in the background; `hermitfs sync` waits for it",
                 true};
}

Result<Engine::Next> Engine::carry_out(Plan plan, Pass pass, const Barrier& barrier,
                                       bool last_round) {
  std::vector<Change>& up = plan.additions.sandbox;
  std::vector<Change>& down = plan.additions.host;
  std::ranges::move(std::exchange(plan.sandbox_removals, {}), std::back_inserter(up));
  const size_t movable =
      up.size() + down.size() + plan.host_removals.size() + plan.put_off +
      std::ranges::count_if(plan.objections, [](auto& entry) { return entry.second.unsettling; });
  stuck_ =
      plan.partial ? 0 : sync_state_.open().size() - std::min(movable, sync_state_.open().size());
  publish();

  // Deletions go last, once it is known which of them are only moves. But they do not wait for
  // ever behind a file that keeps changing.
  SyncState::Lines allowed;
  if (!plan.partial && (down.empty() || last_round)) {
    if (pass == Pass::kFlow)
      allowed = wipe_guard_.lets_through_early(plan.host_removals);
    else if (pass == Pass::kBarrier && may_remove(plan.host_removals, barrier.accept_deletes))
      allowed = std::move(plan.host_removals);
  }
  std::span<const SyncState::Line* const> removals = allowed;
  host_news_ = plan.partial;
  if (up.empty() && down.empty() && removals.empty()) return Next::kNothing;

  const bool plain = TRY(dispatcher_.send(Role::kSandbox, std::move(up), barrier.meter));
  host_news_ |= !plain;
  TRY(bring_down(std::move(down), barrier.meter));
  while (!removals.empty()) {
    const auto part = removals.first(std::min(removals.size(), kLeastPlanLimit));
    removals = removals.subspan(part.size());
    TRY(save());
    TRY(bring_down(removals_from_host(part, options_.one_way), barrier.meter));
  }
  return plan.partial ? Next::kRestOfPlan : plain ? Next::kOutcomes : Next::kAnotherRound;
}

Status Engine::bring_down(std::vector<Change> changes, const Meter& meter) {
  if (on_pull_) std::ranges::for_each(changes, on_pull_);
  TRY(dispatcher_.send(Role::kHost, std::move(changes), meter));
  return absorb(Role::kHost);
}

bool Engine::may_remove(const SyncState::Lines& removals, bool accepted) {
  const bool was_holding = wipe_guard_.state().holding;
  const bool allowed = wipe_guard_.lets_through(removals, accepted);
  recorder_.mark_held(removals, allowed ? 0 : wipe_guard_.held_files(), wipe_guard_.state().lost);
  if (!allowed && undo_log_ && !was_holding) std::ignore = undo_log_->note_held_deletions();
  return allowed;
}

Status Engine::save() {
  if (!baseline_) return {};
  const WipeGuard::State& guard = wipe_guard_.state();
  return baseline_->save({identity_, guard.holding, guard.lost, boots_, !has_old_digests_},
                         sync_state_);
}

}  // namespace hermitfs::sync
