#include "daemon/mirror_history.h"

#include <algorithm>

#include "base/interrupt.h"
#include "base/text.h"
#include "daemon/sync_progress.h"
#include "history/remote_recorder.h"
#include "sandbox/saved_work.h"

namespace hermitfs {

Result<std::unique_ptr<MirrorHistory>> MirrorHistory::open(
    const Sandbox& sandbox, const MountRequest& request, std::shared_ptr<PinnedTree> workspace,
    SyncPeer& peer, std::function<Status(const RelPath&)> admit_loss) {
  // Two daemons must not both take the open steps for their own.
  TRY(sync::lock_state(sandbox.state_folder() + "/mirror"));
  std::vector<std::string> notices;
  auto history = TRY(open_history(sandbox.record(), request.undo_quota,
                                  [&](const std::string& text) { notices.push_back(text); }));
  std::unique_ptr<MirrorHistory> self(
      new MirrorHistory(std::move(history), sandbox, request, workspace, peer));
  if (!request.agent_writes) admit_loss = nullptr;
  self->recorder_ = TRY(history::MirrorRecorder::create(
      *self->history_, {std::move(workspace), std::move(admit_loss)}));
  self->notices_ = std::move(notices);
  return self;
}

MirrorHistory::MirrorHistory(std::unique_ptr<history::History> history, const Sandbox& sandbox,
                             const MountRequest& request, std::shared_ptr<PinnedTree> workspace,
                             SyncPeer& peer)
    : history_(std::move(history)),
      workspace_(std::move(workspace)),
      read_only_(*request.settings.read_only),
      peer_(peer),
      requests_(*history_, workspace_, sandbox.state_folder(), request.mountpoint) {}

void MirrorHistory::attach(sync::Engine& engine) {
  engine_ = &engine;
  for (std::string& text : std::exchange(notices_, {})) engine.problems().announce(std::move(text));
}

void MirrorHistory::start(bool root_is_home) {
  std::ignore = requests_.note_mount(root_is_home);
  recorder_->start();
}

uint64_t MirrorHistory::begin(const std::vector<std::string>* words) {
  if (words != nullptr) return recorder_->begin_command(*words);
  recorder_->cut();
  recorder_->count_jobs(1);
  return 0;
}

void MirrorHistory::note_end(uint64_t id, std::vector<std::string> words,
                             std::optional<int> status) {
  const Lock lock(mutex_);
  endings_.push_back({id, std::move(words), status});
}

bool MirrorHistory::has_ended() const {
  const Lock lock(mutex_);
  return !endings_.empty();
}

void MirrorHistory::close_ended() {
  Lock lock(mutex_);
  const std::vector<Ending> endings = std::exchange(endings_, {});
  lock.unlock();
  for (const Ending& ending : endings) {
    recorder_->end_command(ending.id, ending.words, ending.status);
    if (ending.id == 0) recorder_->count_jobs(-1);
  }
  if (const std::string problem = recorder_->problem(); !problem.empty())
    engine_->problems().announce("the history is not recording: " + problem, true);
}

void MirrorHistory::cut() {
  close_ended();
  recorder_->cut();
}

Status MirrorHistory::close_steps(bool is_up) {
  TRY(engine_->watch_host(sync::ScanMode::kBarrier));
  recorder_->cut();
  return is_up ? fetch_held() : Status();
}

Status MirrorHistory::fetch_held() {
  if (!recorder_->lacks_held() || !peer_.is_open()) return {};
  const Status fetched = recorder_->fetch_held(peer_);
  return fetched.code() == ECONNRESET ? Status() : fetched;
}

Status MirrorHistory::refill_root(const std::function<Status()>& barrier) {
  const std::optional<history::RootRemoval> removal = recorder_->take_root_removal();
  if (!removal) return {};
  recorder_->cut();
  history::Operation operation{*history_, workspace_, this};
  Status refilled = history::refill_root(operation, *removal, engine_->rules());
  recorder_->attribute_to(&operation.step);
  if (refilled) refilled = barrier();
  recorder_->attribute_to(nullptr);
  TRY(history_->close(operation.step));
  if (!operation.changes.empty())
    engine_->problems().announce("the history gave back " +
                                 count_of(operation.changes.size(), "path") +
                                 " that went with the sandbox's folder");
  for (std::string& line : operation.problems.take_notices().lines)
    engine_->problems().announce(std::move(line));
  return refilled;
}

void MirrorHistory::tend(const std::function<bool()>& is_wanted) {
  // A step stays open for the outcomes of its pushes.
  if (!peer_.is_busy()) recorder_->cut_if_quiet();
  const InterruptScope scope(is_wanted);
  // Until the engine's next round, a file that has just arrived still counts as held.
  const std::optional<Clock::time_point> due = engine_->due();
  const bool is_settled = !due || *due > Clock::now();
  if (is_settled && !engine_->needs_push() && !peer_.is_busy()) std::ignore = fetch_held();
}

// Without the sandbox, an operation goes on with what is on the host.
Status MirrorHistory::catch_up(history::Operation& operation, const RunBarrier& barrier,
                               bool accept_deletes) {
  const Status synced = barrier(accept_deletes);
  if (synced.code() == EINTR) return synced;
  if (synced) operation.sandbox = this;
  TRY(synced ? fetch_held() : engine_->watch_host(sync::ScanMode::kBarrier));
  cut();
  return {};
}

// What the sync does next follows from the operation, and so is a part of its step.
Result<HistoryReport> MirrorHistory::finish(history::Operation& operation, const Status& outcome,
                                            const RunBarrier& barrier,
                                            const std::function<Status()>& before_sync) {
  Status synced;
  if (!operation.dry_run && !operation.changes.empty()) {
    recorder_->attribute_to(&operation.step);
    synced = before_sync();
    if (synced) synced = barrier(false);
    recorder_->attribute_to(nullptr);
  }
  HistoryReport report = TRY(requests_.finish(operation, outcome));
  std::vector<std::string>& lines = report.notices.lines;
  std::vector<std::string> syncs = engine_->problems().take_notices().lines;
  std::erase_if(syncs,
                [&](const std::string& line) { return std::ranges::count(lines, line) > 0; });
  lines.insert(lines.begin(), syncs.begin(), syncs.end());
  if (!synced) lines.push_back("the sandbox is yet to follow: " + synced.error().message);
  return report;
}

// The sync's own session must never see a path that each side keeps, or it would send the host's.
Status MirrorHistory::revealing(history::Operation& operation, const std::vector<RelPath>& named,
                                const std::function<Status()>& work) {
  const Rules& rules = engine_->rules();
  const Rules wider = TRY(history::rules_revealing(*history_, rules, {named.begin(), named.end()}));
  if (wider.source() == rules.source() || operation.sandbox == nullptr) return work();
  history::RemoteRecorder session(*history_, peer_, {workspace_});
  operation.sandbox = &session;
  Status done = session.catch_up(wider, sync::ScanMode::kBarrier, operation.progress);
  if (done) done = work();
  peer_.close();
  operation.sandbox = nullptr;
  return done;
}

Result<HistoryReport> MirrorHistory::pull(const ctl::Pull& request, const RunBarrier& barrier,
                                          ProgressSink& caller) {
  const std::string folder = TRY(requests_.destination_of(request));
  const bool is_workspace = folder == workspace_->root_path();
  if (is_workspace && read_only_)
    return Error{EROFS, "the mount is read-only; name a folder with --to DEST"};
  if (!is_workspace) TRY(peer_.check_apart(folder));
  history::Operation operation{*history_, workspace_, nullptr, request.dry_run,
                               show_sync_progress(caller)};
  TRY(catch_up(
      operation, barrier,
      is_workspace && request.accept_deletes && request.paths.empty() && !request.dry_run));
  if (is_workspace && !request.accept_deletes) {
    // The sync's guard has the last word on its own held deletions.
    history::PlaceRecord place = TRY(history_->workspace()).value();
    place.holding = engine_->wipe_guard().state().holding;
    TRY(history_->paths().store_place(place));
  }
  const Status pulled =
      revealing(operation, request.accepts_paths ? request.paths : std::vector<RelPath>(),
                [&] { return requests_.pull(operation, request); });
  return finish(operation, pulled, barrier, [] { return Status(); });
}

Result<HistoryReport> MirrorHistory::undo(const ctl::Undo& request, const RunBarrier& barrier,
                                          ProgressSink& caller) {
  history::Operation operation{*history_, workspace_, nullptr, request.dry_run,
                               show_sync_progress(caller)};
  TRY(catch_up(operation, barrier, false));
  const bool is_bare = !request.step && !request.to && !request.redo && request.paths.empty();
  const history::PathSet held = is_bare ? engine_->held_deletions() : history::PathSet();
  history::Undone undone;
  const Status outcome = revealing(operation, request.paths, [&]() -> Status {
    undone = TRY(requests_.undo(operation, request, held));
    return {};
  });
  return finish(operation, outcome, barrier, [&] {
    engine_->give_back(held);
    engine_->wipe_guard().credit(undone.recovered);
    return engine_->hold_again(undone.held_again);
  });
}

}  // namespace hermitfs
