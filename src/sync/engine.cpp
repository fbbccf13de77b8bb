#include "sync/engine.h"

#include <fcntl.h>
#include <fmt/format.h>

#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "sync/flush.h"
#include "sync/recovery.h"

namespace hermitfs::sync {
namespace {

constexpr int kMaxRestarts = 20;
// An editor that saves .hermitignore leaves it empty or missing for a moment, in which nothing may
// go up.
constexpr auto kRulesDebounce = 500ms;

OnProgress running_totals(OnProgress progress) {
  return [progress = std::move(progress), files = uint64_t{0}, bytes = uint64_t{0}](
             uint64_t more_files, uint64_t more_bytes) mutable {
    progress(files += more_files, bytes += more_bytes);
  };
}

}  // namespace

Result<UniqueFd> lock_state(const std::string& folder) {
  TRY(make_private_folder(folder));
  return open_locked(folder + "/lock", O_RDWR | O_CREAT, [] {
    return Error{EBUSY, "another hermitfs is syncing with this sandbox; unmount it or let it end"};
  });
}

Result<std::unique_ptr<Engine>> Engine::open(EngineOptions options, Peer& peer,
                                             Recorder& recorder) {
  const std::string folder = options.state_folder;
  UniqueFd lock = TRY(lock_state(folder));
  auto rule_source = std::make_unique<WorkspaceRules>(options.host->root_path(), false);
  Rules rules = TRY(rule_source->current());

  std::unique_ptr<Engine> engine(
      new Engine(std::move(options), peer, std::move(rule_source), std::move(rules), recorder));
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
        "nothing is deleted, and what the sandbox has beyond the host's files stays there, left "
        "alone",
        printable(TRY(Database::set_aside(path)))));
    sync_state_ = SyncState();
    lost_baseline_ = true;
    opened = Baseline::open(path, sync_state_);
  }
  if (!opened) return opened.error();
  Baseline& baseline = baseline_.emplace(std::move(*opened));
  identity_ = baseline.header().identity;
  boots_ = baseline.header().boots;
  must_infer_intents_ = baseline.has_intents();
  has_old_digests_ = !identity_.empty() && !baseline.header().has_new_digests;
  wipe_guard_.resume({baseline.header().holding_deletions, baseline.header().lost_files});
  checkpointer_.emplace(Both<Side*>{&host_, &peer_}, baseline,
                        TRY(PinnedTree::pin(options_.state_folder)));
  return {};
}

Engine::Engine(EngineOptions options, Peer& peer, std::unique_ptr<WorkspaceRules> rule_source,
               Rules rules, Recorder& recorder)
    : options_(std::move(options)),
      peer_(peer),
      rule_source_(std::move(rule_source)),
      rules_(std::move(rules)),
      history_(recorder),
      inbound_(*options_.host, sync_state_, rules_, &history_),
      host_(options_.host, rules_, options_.state_folder + "/digests", &inbound_),
      wipe_guard_(sync_state_),
      dispatcher_({&host_, &peer_}, sync_state_, problems_, history_, options_.should_pause),
      plan_recorder_(sync_state_, problems_, rules_) {
  problems_.set_pull_command("hermitfs pull " + shell_word(options_.host->root_path()));
}

// A mirror that has synced before has the same project on both sides by right.
void Engine::set_first_sync(FirstSync first_sync) {
  const bool has_synced = !identity_.empty() || lost_baseline_;
  if (first_sync.policy != FirstSync::Policy::kRefuseProject || !has_synced)
    first_sync_ = std::move(first_sync);
}

Status Engine::watch_host(ScanMode scan_mode) {
  Status scanned = scan_host(scan_mode);
  history_.commit(peer_.is_open() ? &sync_state_ : nullptr, rules_);
  update_counters();
  return scanned;
}

Status Engine::run_background() {
  if (new_rules_) return {};
  return run([this]() -> Status {
    if (!peer_.is_open()) TRY(open_session());
    if (peer_.is_dirty()) TRY(peer_.scan(ScanMode::kBackground, {}));
    TRY(checkpointer_->advance());
    TRY(run_rounds(Pass::kBackground, {}));
    if (!must_plan_) history_.synced(sync_state_, rules_);
    return {};
  });
}

DueTime Engine::due() const {
  const DueTime scan = host_.index().due();
  if (new_rules_) return earlier_of(scan, new_rules_->second);
  if (!peer_.is_open()) return scan;
  return earlier_of(scan, must_plan_ && !peer_.is_busy() ? Clock::now() : checkpointer_->due());
}

Status Engine::push() {
  needs_push_ |= dispatcher_.allow_retries(Role::kSandbox);
  return run([this]() -> Status {
    TRY(scan_and_open(ScanMode::kCommand));
    return needs_push_ ? run_rounds(Pass::kPush, {}) : Status();
  });
}

Status Engine::push_and_wait() {
  return run([this]() -> Status {
    TRY(push());
    return read_reports(Role::kSandbox);
  });
}

Status Engine::run_barrier(Barrier barrier) {
  if (barrier.progress) barrier.progress = running_totals(std::move(barrier.progress));
  const bool full = barrier.scan_mode == ScanMode::kFull;
  if (full)
    dispatcher_.clear_failures();
  else
    dispatcher_.allow_retries(Role::kHost);
  return run([&]() -> Status {
    // Requested first, so that the two sides scan at the same time.
    if (peer_.is_open() && barrier.scan_mode != ScanMode::kNone)
      TRY(peer_.scan(barrier.scan_mode, {}));
    if (identity_.empty()) TRY(seed(barrier.progress));
    TRY(scan_and_open(full ? ScanMode::kFull : barrier.rescan()));
    TRY(run_rounds(Pass::kBarrier, barrier));
    history_.synced(sync_state_, rules_);
    return {};
  });
}

Status Engine::finish() {
  return run([this]() -> Status {
    TRY(save());
    if (baseline_->has_journal() && !peer_.is_open()) TRY(open_session());
    TRY(checkpointer_->finish());
    boots_ = {};
    return save();
  });
}

Status Engine::run(const std::function<Status()>& pass) {
  Status status;
  for (int restarts = 0; restarts <= kMaxRestarts; ++restarts) {
    status = pass();
    if (status) break;
    needs_push_ = must_plan_ = true;
    if (status.code() == kPaused) {
      if (read_reports(Role::kHost)) std::ignore = save();
      break;
    }
    peer_.close();
    abandon_transfers();
    if (read_reports(Role::kHost)) dispatcher_.infer_outcomes(Role::kHost);
    std::ignore = save();
    if (status.code() != ECONNRESET && status.code() != ESTALE) break;
  }
  if (!needs_push_) peer_.caught_up();
  history_.commit(peer_.is_open() ? &sync_state_ : nullptr, rules_);
  dispatcher_.announce_split_links();
  update_counters();
  return status;
}

void Engine::abandon_transfers() {
  host_.abandon();
  dispatcher_.forget_paused();
  checkpointer_->abandon();
}

void Engine::update_counters() {
  pending_ = sync_state_.dirty().size() - std::min(stuck_, sync_state_.dirty().size());
  unwatched_ = host_.index().unwatched();
}

// The rules depend on whether the sandbox's root is its home, which the first connection tells.
Status Engine::scan_and_open(ScanMode scan_mode) {
  if (!knows_root_ && TRY(peer_.connect()).is_home) {
    rule_source_ = std::make_unique<WorkspaceRules>(options_.host->root_path(), true);
    set_rules(TRY(rule_source_->current()));
  }
  knows_root_ = true;
  TRY(scan_host(scan_mode));
  return peer_.is_open() ? Status() : open_session();
}

void Engine::set_rules(Rules rules) {
  rules_ = std::move(rules);
  must_tell_all_ = true;
  peer_.close();
  dispatcher_.clear_failures();
  host_.index().set_rules(rules_);
}

Status Engine::scan_host(ScanMode scan_mode) {
  TRY(host_.scan(scan_mode, dispatcher_.take_stale(Role::kHost)));
  // The rules are read after the scan, so that a line written before a file applies to that file.
  const Rules latest = TRY(rule_source_->current());
  if (latest.source() != rules_.source()) {
    if (!new_rules_ || new_rules_->first != latest.source())
      new_rules_ = {latest.source(), Clock::now() + kRulesDebounce};
    if (scan_mode == ScanMode::kBackground && Clock::now() < new_rules_->second) return {};
    set_rules(latest);
    TRY(host_.scan(scan_mode, {}));
  }
  new_rules_.reset();
  host_.remove_abandoned();
  return read_reports(Role::kHost);
}

Status Engine::open_session() {
  abandon_transfers();
  history_.lost_track(false);
  const FileId& own = options_.host->root_id();
  const Peer::Root root = TRY(peer_.connect());
  const std::string identity = fmt::format("{} {} {}", root.identity, own.inode, own.birth_ns);
  if (identity != identity_) TRY(forget_sandbox());

  const BucketSums assumed = sync_state_.sum_sandbox();
  const Peer::Opening opening = TRY(peer_.open(rules_.source(), assumed));
  dispatcher_.clock_skew().measure(opening.min_skew_ns, opening.max_skew_ns);
  sync_state_.drop_stale(assumed, opening.actual);
  TRY(read_reports(Role::kSandbox));
  dispatcher_.infer_outcomes(Role::kSandbox);
  needs_push_ = must_plan_ = true;
  const Both<std::string> boots{boot_of(*options_.host), opening.boot};
  if (identity == identity_) {
    if (adopt_left_alone(sync_state_, first_sync_)) history_.lost_track(true);
    first_sync_ = {};
    return recover(boots);
  }

  const auto has_sandbox_file = [](const Row& row) { return row.second.now.sandbox.has_content(); };
  if (first_sync_.policy != FirstSync::Policy::kLeaveAlone && !host_.index().is_whole() &&
      (first_sync_.ancestors || std::ranges::any_of(sync_state_.rows(), has_sandbox_file))) {
    TRY(scan_host(ScanMode::kBarrier));
    if (!peer_.is_open()) return Error{ECONNRESET, "the rules changed during the first sync"};
  }
  // These entries are saved together with the identity, and before anything is sent.
  TRY(set_first_baseline(sync_state_, first_sync_, problems_));
  first_sync_ = {};
  identity_ = identity;
  boots_ = boots;
  return save();
}

Status Engine::recover(const Both<std::string>& boots) {
  if (std::exchange(has_old_digests_, false)) renew_digests(sync_state_);
  if (must_infer_intents_)
    TRY(baseline_->read_intents([this](const Change& sent) { dispatcher_.infer_outcome(sent); }));
  must_infer_intents_ = false;
  const auto crashed = [&](Role role) {
    return !boots_[role].empty() && boots_[role] != boots[role];
  };
  const Both<bool> sides{crashed(Role::kHost), crashed(Role::kSandbox)};
  if (sides.host || sides.sandbox) {
    TRY(save());
    if (const size_t paths =
            TRY(recover_unflushed(sync_state_, *baseline_, sides, {&host_, &peer_}));
        paths > 0)
      problems_.announce(
          fmt::format("{} went down before {} had reached the disk; the other side's version "
                      "comes back, or both are kept",
                      sides.host ? "the host" : "the sandbox", count_of(paths, "synced path")));
  }
  boots_ = boots;
  return save();
}

Status Engine::forget_sandbox() {
  if (!identity_.empty() && first_sync_.policy != FirstSync::Policy::kAdopt)
    problems_.announce(
        "the workspace's folder is a new one, in the sandbox or on the host: the sandbox is seeded "
        "again, and nothing that it holds now comes down");
  identity_.clear();
  history_.lost_track(true);
  sync_state_.forget_sandbox();
  dispatcher_.forget();
  must_infer_intents_ = false;
  may_remove({}, true);
  return save();
}

Status Engine::read_reports(Role role) {
  Side& side = role == Role::kHost ? static_cast<Side&>(host_) : peer_;
  const uint64_t limit = std::max(options_.listing_limit, sync_state_.memory());
  uint64_t received = 0;
  while (std::optional<Report> report = TRY(side.next_report())) {
    uint64_t memory = 0;
    for (const Update& update : report->updates) memory += SyncState::memory_of(update.path);
    received += report->more ? std::max(memory, kMinReportMemory) : memory;
    TRY(record_report(role, std::move(*report)));
    if (role == Role::kSandbox && (sync_state_.memory() > limit || received > 2 * limit)) {
      sync_state_.revert_sandbox();
      return listing_too_long();
    }
  }
  return {};
}

Status Engine::record_report(Role role, Report report) {
  for (const Outcome& outcome : report.outcomes) {
    TRY(dispatcher_.record_outcome(role, outcome));
    needs_push_ |= role == Role::kSandbox && outcome.code == kRaced;
  }
  must_plan_ |= !report.outcomes.empty() || !report.updates.empty();
  for (Update& update : report.updates) record_update(role, std::move(update));
  for (const RelPath& path : report.postponed)
    problems_.announce(
        fmt::format("on its way: {}: a program {} keeps writing to it, so the other side has an "
                    "earlier version",
                    printable(path.str()), place_of(role)));
  return {};
}

void Engine::record_update(Role role, Update update) {
  const auto& [path, node, content, open_for_writing] = update;
  if (role == Role::kHost)
    needs_push_ |= node.is_syncable() || sync_state_.at(path).now.host.is_syncable();
  else if (node.size >= kLargeFile)
    large_files_[path] = ++large_updates_;
  else
    large_files_.erase(path);
  if (role == Role::kHost)
    history_.host_changed(path, sync_state_.at(path).now.host, node);
  else
    history_.sandbox_changed(update);
  if (!open_for_writing && dispatcher_.allow_retry_if_in_use(role, path)) needs_push_ = true;
  sync_state_.observe(role, path, node);
  if (update.content) dispatcher_.cache_content(std::move(*update.content));
}

Status Engine::save() {
  const WipeGuard::State& guard = wipe_guard_.state();
  return baseline_->save({identity_, guard.holding, guard.lost, boots_, !has_old_digests_},
                         sync_state_, !must_infer_intents_ && !dispatcher_.awaits_outcomes());
}

}  // namespace hermitfs::sync
