// Mirror mode: the mount shows the host's workspace, and a sync engine keeps the sandbox's alike.

#include <fmt/format.h>
#include <poll.h>
#include <spdlog/spdlog.h>

#include <array>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/text.h"
#include "base/xdg.h"
#include "daemon/mirror_history.h"
#include "daemon/mount_mode.h"
#include "daemon/sync_progress.h"
#include "daemon/write_behind_mode.h"
#include "overlay/mirror_mount.h"
#include "remotesync/sync_peer.h"

namespace hermitfs {
namespace {

// A background pass waits this long for further changes, and a little longer for each pending one,
// since a pass looks at all of those.
constexpr auto kDebounceTime = 10ms;
constexpr auto kDebounceTimePerPath = 2us;
constexpr size_t kMaxPathsInStatus = 1000;

class MirrorMode final : public MountMode {
 public:
  MirrorMode(Link& link, const MountRequest& request, const Sandbox& sandbox,
             sync::EngineOptions options)
      : link_(link),
        request_(request),
        sandbox_(sandbox),
        options_(std::move(options)),
        peer_(link, sandbox.id(), options_.host->root_path()) {
    options_.should_pause = [this] { return callers_waiting_ > 0 && may_pause_; };
    peer_.mirror([this] { wakeup_.notify(); });
  }

  // Scans the host's workspace.
  void warm_up() override {
    if (open_engine()) std::ignore = engine_->watch_host(sync::ScanMode::kBarrier);
  }

  // The first sync makes the sandbox's root if that is missing, and refuses one that overlaps the
  // workspace.
  Status start(ProgressSink& user) override {
    sync::FirstSync first_sync = TRY(sandbox_.plan_first_sync());
    if (!engine_) TRY(open_engine());
    engine_->set_first_sync(std::move(first_sync));
    // kBarrier is deep enough, since a new index scans everything anyway.
    const Notices notices = TRY(sync_both_ways(
        {.scan_mode = sync::ScanMode::kBarrier, .progress = show_sync_progress(user)}));
    history_->start(link_.welcome().root_is_home());
    TRY(open_view());
    const FileId root = link_.welcome().root.value_or(RootInfo{}).attr.id;
    TRY(behind_.start(view_->sandbox(), sandbox_, root, user));
    background_ = std::jthread([this](const std::stop_token& stop) { sync_in_background(stop); });
    show_notices(notices, user);
    return {};
  }

  Result<Mount*> mount(MountOptions options) override {
    options.listener = &history_->recorder();
    return view_->mount(std::move(options));
  }

  Result<int> run_command(const std::vector<std::string>& words, const RunCommand& run,
                          ProgressSink& caller) override {
    TRY(behind_.before_command(caller));
    const Result<CommandStart> start = before_command(&words);
    const Result<int> status = start ? run_and_sync(*start, words, run, caller) : start.error();
    view_->catch_up();
    report_missing_changes(caller);
    return status;
  }

  Result<uint64_t> before_job(ProgressSink& caller) override {
    TRY(behind_.before_command(caller));
    return TRY(before_command(nullptr)).connection;
  }

  void job_ended(std::vector<std::string> words, std::optional<int> status) override {
    history_->note_job_end(std::move(words), status);
    wakeup_.notify();
  }

  Result<ctl::SyncResult> sync(const ctl::Sync& request, ProgressSink& caller) override {
    TRY(behind_.before_sync(request, caller));
    TRY(view_->before_barrier());
    const Notices notices = TRY(sync_both_ways(
        {.accept_deletes = request.accept_deletes, .progress = show_sync_progress(caller)}));
    TRY(view_->after_sync());
    ctl::SyncResult result = show_notices(notices, caller);
    if (report_missing_changes(caller)) result.clean = false;
    return result;
  }

  Result<ctl::SyncResult> undo(const ctl::Undo& request, ProgressSink& caller) override {
    return with_history(
        caller, [&](const auto& barrier) { return history_->undo(request, barrier, caller); });
  }

  Result<ctl::SyncResult> pull(const ctl::Pull& request, ProgressSink& caller) override {
    ctl::SyncResult result = TRY(with_history(
        caller, [&](const auto& barrier) { return history_->pull(request, barrier, caller); }));
    if (behind_.report(caller)) result.clean = false;
    return result;
  }

  Result<ctl::SyncResult> push(const ctl::Push& /*request*/, ProgressSink& /*caller*/) override {
    return Error{
        EINVAL,
        "a mirror sends the workspace's changes by itself, and `hermitfs sync` waits for them; "
        "to send a path that is left out, allow it in .hermitignore"};
  }

  void close_steps(ProgressSink& caller) override {
    const InterruptScope scope(
        [end = Clock::now() + kLongestWaitForSteps] { return Clock::now() > end; });
    const Result<Permit> engine = take_engine(Priority::kHigh);
    if (!engine || !history_->close_steps(link_.connection() != 0)) caller.notice(kStillRecording);
  }

  void add_status(nlohmann::json& report) const override {
    const auto paths = [this](sync::Problem::Topic topic) {
      nlohmann::json list = nlohmann::json::array();
      for (const auto& [path, reason] : engine_->problems().list(topic, kMaxPathsInStatus))
        list.push_back({{"path", printable(path.str())}, {"reason", reason}});
      return list;
    };
    using enum sync::Problem::Topic;
    add_file_status(view_->sandbox(), view_->git_guard(), report);
    behind_.add_status(report);
    history_->add_status(report);
    const Lock lock(mutex_);
    report["sync"] = {
        {"pending", engine_->pending()}, {"undo_steps", report["history"]["undo_steps"]},
        {"problem", last_error_},        {"conflicts", paths(kConflict)},
        {"held", paths(kHeld)},          {"left_out", paths(kLeftOut)},
        {"unreadable", paths(kFailed)},  {"left_alone", paths(kLeftAlone)}};
    report["sync"]["unwatched"] = {{"host", engine_->unwatched()}, {"sandbox", peer_.unwatched()}};
  }

  // The last sync, which also flushes both disks.
  Result<bool> finish(ProgressSink& user) override {
    background_ = {};
    const bool lacks_changes = behind_.finish(user);
    const Status handed_over = view_->before_barrier();
    const Result<Notices> notices = sync_both_ways({.progress = show_sync_progress(user)});
    Permit engine;
    const Status flushed =
        notices ? run_pass(engine, [this] { return engine_->finish(); }) : notices.error();
    if (!flushed) return flushed.error().within("the last sync failed; mount again to finish it");
    engine.reset();
    const bool clean = show_notices(*notices, user).clean;
    TRY(handed_over);
    return !report_lost_writes(view_->sandbox(), user) && clean && !lacks_changes;
  }

 private:
  using Notices = sync::Problems::Notices;

  // For the engine. kLow is a caller that has paused its copy of a large file to let others in.
  enum class Priority { kHigh, kLow, kBackground };

  // The engine's state when a command began, to tell the command's changes from earlier ones.
  struct CommandStart {
    uint64_t connection = 0;  // only a command that starts on it is sure to see the host's changes
    uint64_t id = 0;          // in the history
    uint64_t engine_mark = 0;
    uint64_t removed_files = 0;  // the wipe guard's count
  };

  // Names the changes through the mount that the sandbox lacks. True if there are any.
  bool report_missing_changes(ProgressSink& caller) {
    const bool has_lost = report_lost_writes(view_->sandbox(), caller);
    return behind_.report(caller) || has_lost;
  }

  Status open_engine() {
    if (!history_)
      history_ = TRY(MirrorHistory::open(sandbox_, request_, options_.host, peer_,
                                         [this](const RelPath& path) { return admit_loss(path); }));
    engine_ = TRY(sync::Engine::open(options_, peer_, history_->recorder()));
    history_->attach(*engine_);
    return {};
  }

  // For an agent that is about to remove or empty a file through the mount.
  Status admit_loss(const RelPath& path) {
    const Permit engine = TRY(take_engine(Priority::kHigh));
    if (engine_->wipe_guard().admit_loss(path)) return {};
    engine_->problems().announce(
        "held: deletions through the mount were refused, since they would take most of the "
        "workspace; "
        "`hermitfs sync --accept-deletes` lets them go on, and `hermitfs undo` gives back the "
        "others");
    return os_error("the wipe guard", EPERM);
  }

  // `work` has the engine, and gets a function that runs a barrier. Others may have the engine
  // during the first barrier alone, so that what a later one does belongs to `work`'s step.
  template <class Work>
  Result<ctl::SyncResult> with_history(ProgressSink& caller, const Work& work) {
    std::ignore = view_->before_barrier();
    Permit engine = TRY(take_engine(Priority::kHigh));
    bool is_first = true;
    const MirrorHistory::RunBarrier barrier = [&](bool accept_deletes) {
      may_pause_ = std::exchange(is_first, false);
      const sync::Engine::Barrier wanted{.scan_mode = sync::ScanMode::kBarrier,
                                         .accept_deletes = accept_deletes,
                                         .progress = show_sync_progress(caller)};
      Status synced =
          record_outcome(run_pass(engine, [&] { return engine_->run_barrier(wanted); }));
      may_pause_ = true;
      return synced;
    };
    const Result<HistoryReport> report = work(barrier);
    engine.reset();
    if (!view_->after_sync()) view_->catch_up();  // an undo needs no link
    return show_report(TRY(report), caller);
  }

  Status open_view() {
    const auto while_sync_waits = [this](const std::function<Status()>& work) -> Status {
      Permit engine;
      TRY(run_pass(engine, [this] { return engine_->push_and_wait(); }));
      return work();
    };
    view_ = TRY(MirrorMount::create(
        link_, *engine_,
        {options_.host, sandbox_.state_folder(), sandbox_.cache_folder(), request_.mountpoint,
         request_.trust_git, request_.executable, while_sync_waits}));
    return {};
  }

  // Returns once the host's changes are on their way, so that a command sent next will see them.
  // A job has no `words` yet.
  Result<CommandStart> before_command(const std::vector<std::string>* words) {
    TRY(view_->before_barrier());
    Permit engine;
    TRY(record_outcome(run_pass(engine, [this] { return engine_->push(); })));
    return CommandStart{peer_.connection(), history_->begin(words), engine_->mark(),
                        engine_->wipe_guard().removed_files()};
  }

  Result<int> run_and_sync(const CommandStart& start, const std::vector<std::string>& words,
                           const RunCommand& run, ProgressSink& caller) {
    const Result<int> status = run(start.connection);
    const Result<Notices> notices = after_command(start, words, status);
    if (notices) show_notices(*notices, caller);
    if (notices || !status) return status;
    return notices.error().within(
        fmt::format("the command exited with {}, but its changes are not all here yet", *status));
  }

  // With an exit `status`, the agent has announced the command's changes too.
  Result<Notices> after_command(const CommandStart& start, const std::vector<std::string>& words,
                                const Result<int>& status) {
    Permit engine;
    const Status synced = run_pass(engine, [&] {
      return engine_->run_barrier(
          {.scan_mode = status ? sync::ScanMode::kNone : sync::ScanMode::kBarrier,
           .command_mark = start.engine_mark});
    });
    history_->note_end(start.id, words, status ? std::optional(*status) : std::nullopt);
    if (!engine) return synced.error();
    history_->close_ended();
    TRY(record_outcome(synced));
    TRY(refill_root());
    announce_removals(start.removed_files);
    return engine_->problems().take_notices();
  }

  // Returns once both sides agree.
  Result<Notices> sync_both_ways(const sync::Engine::Barrier& barrier) {
    Permit engine = TRY(take_engine(Priority::kHigh));
    const uint64_t removed_files = engine_->wipe_guard().removed_files();
    const Status synced = run_pass(engine, [&] { return engine_->run_barrier(barrier); });
    if (engine) history_->cut();
    TRY(record_outcome(synced));
    TRY(refill_root());
    TRY(history_->fetch_held());
    if (!barrier.accept_deletes) announce_removals(removed_files);
    return engine_->problems().take_notices();
  }

  Status refill_root() {
    return history_->refill_root([this] {
      const bool may_pause = may_pause_.exchange(false);
      const Status synced = engine_->run_barrier({.scan_mode = sync::ScanMode::kBarrier});
      may_pause_ = may_pause;
      return record_outcome(synced);
    });
  }

  void announce_removals(uint64_t count_before) {
    const uint64_t files = engine_->wipe_guard().removed_files() - count_before;
    if (files <= sync::WipeGuard::kFreeLosses) return;
    engine_->problems().announce(fmt::format(
        "{} files were deleted or emptied on the host; `hermitfs undo` gives them back", files));
  }

  // Runs `pass` to its end, and lets other callers have the engine whenever it pauses. `engine` may
  // be empty before. It holds the engine afterwards, unless the wait for it was interrupted.
  Status run_pass(Permit& engine, const std::function<Status()>& pass) {
    if (!engine) engine = TRY(take_engine(Priority::kHigh));
    for (;;) {
      Status status = pass();
      if (status.code() != sync::kPaused) return status;
      engine.reset();
      engine = TRY(take_engine(Priority::kLow));
    }
  }

  // A lock with priorities: the caller alone may use engine_ while it holds the Permit.
  Result<Permit> take_engine(Priority priority) {
    const bool is_urgent = priority == Priority::kHigh;
    Lock lock(mutex_);
    if (is_urgent) ++callers_waiting_;
    const Status free = wait_until(engine_freed_, lock, [&]() REQUIRES(mutex_) {
      return !engine_taken_ && (is_urgent || callers_waiting_ == 0);
    });
    if (is_urgent) --callers_waiting_;
    TRY(free);
    engine_taken_ = true;
    return Permit(this, [this, priority](void*) {
      // The caller's pass may have used up the events that would have woken the background thread.
      if (priority != Priority::kBackground) wakeup_.notify();
      const Lock release_lock(mutex_);
      engine_taken_ = false;
      engine_freed_.notify_all();
    });
  }

  Status record_outcome(Status status) {
    if (status.code() == EINTR || status.code() == sync::kPaused) return status;
    const std::string problem = status ? "" : status.error().message;
    const Lock lock(mutex_);
    if (!status && problem != last_error_) spdlog::warn("sync failed: {}", problem);
    last_error_ = problem;
    return status;
  }

  bool last_pass_failed() const {
    const Lock lock(mutex_);
    return !last_error_.empty();
  }

  void sync_in_background(const std::stop_token& stop) {
    const InterruptScope scope([&] { return stop.stop_requested(); });
    const std::stop_callback wake(stop, [this] { wakeup_.notify(); });
    DueTime due;
    for (Backoff retry(1s, 60s); !stop.stop_requested();) {
      await_work(due);
      sleep(stop, kDebounceTime + kDebounceTimePerPath * engine_->pending(), false);
      wakeup_.clear();
      Status outcome;
      if (const Result<Permit> engine = take_engine(Priority::kBackground)) {
        outcome = background_pass();
        history_->tend([this] { return callers_waiting_ > 0; });
        due = earlier_of(engine_->due(), history_->recorder().due());
      }
      if (outcome || outcome.code() == sync::kPaused) {
        retry.reset();
        continue;
      }
      sleep(stop, retry.next(), true);
      due = Clock::now();
    }
  }

  // A resting link is woken only for the host's changes, and not again after a failure, since an
  // open one may cost money. A link that is down wakes this thread when it is back.
  Status background_pass() {
    if (const Status watched = engine_->watch_host(); !watched) return record_outcome(watched);
    const LinkStatus::State state = link_.status().state;
    if (state == LinkStatus::State::kUp && history_->has_ended()) {
      TRY(record_outcome(engine_->run_barrier({.scan_mode = sync::ScanMode::kBarrier})));
      history_->close_ended();
    }
    const bool wakes =
        state == LinkStatus::State::kResting && engine_->needs_push() && !last_pass_failed();
    if (state != LinkStatus::State::kUp && !wakes) return {};
    TRY(record_outcome(engine_->run_background()));
    return refill_root();
  }

  void await_work(DueTime due) const {
    std::array<pollfd, 2> events{{{wakeup_.fd(), POLLIN, 0}, {engine_->fd(), POLLIN, 0}}};
    ::poll(events.data(), events.size(), poll_timeout(due));
  }

  // With `until_recovered`, it ends early once a caller's pass has succeeded.
  void sleep(const std::stop_token& stop, Clock::duration time, bool until_recovered) {
    Lock lock(mutex_);
    for (const auto end = Clock::now() + time; Clock::now() < end;) {
      if (stop.stop_requested() || (until_recovered && last_error_.empty())) return;
      engine_freed_.wait_until(lock, std::min(end, Clock::now() + 200ms));
    }
  }

  Link& link_;
  const MountRequest& request_;
  const Sandbox& sandbox_;
  sync::EngineOptions options_;
  EventFd wakeup_;  // wakes the background thread
  SyncPeer peer_;
  std::unique_ptr<MirrorHistory> history_;
  std::unique_ptr<sync::Engine> engine_;  // from start() on; see take_engine()
  std::unique_ptr<MirrorMount> view_;
  WriteBehindMode behind_;  // for the paths that the sandbox stores

  mutable Mutex mutex_;  // never held during a pass
  std::condition_variable engine_freed_;
  bool engine_taken_ GUARDED_BY(mutex_) = false;
  std::string last_error_ GUARDED_BY(mutex_);  // empty if the latest pass succeeded
  std::atomic<size_t> callers_waiting_ = 0;    // changed under mutex_; a pass reads it without
  std::atomic<bool> may_pause_ = true;

  std::jthread background_;
};

}  // namespace

Result<std::unique_ptr<MountMode>> create_mirror_mode(Link& link, const MountRequest& request,
                                                      const Sandbox& sandbox) {
  sync::EngineOptions options{.host = TRY(PinnedTree::pin(*request.settings.workspace)),
                              .state_folder = sandbox.state_folder() + "/mirror",
                              .read_only = *request.settings.read_only};
  TRY(make_private_folder(options.state_folder));
  return std::make_unique<MirrorMode>(link, request, sandbox, std::move(options));
}

}  // namespace hermitfs
