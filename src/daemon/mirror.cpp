#include "daemon/mirror.h"

#include <fmt/format.h>
#include <malloc.h>
#include <poll.h>
#include <spdlog/spdlog.h>

#include <array>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "remotesync/sync_peer.h"
#include "sync/engine.h"

namespace hermitfs {
namespace {

// Changes gather for this long before a background pass, and a little longer for each one that is
// pending, since a pass looks at all of those.
constexpr auto kMirrorGatherTime = 10ms;
constexpr auto kGatherTimePerPath = 2us;
constexpr auto kFirstFlowRetry = 1s;
constexpr auto kLastFlowRetry = 60s;
constexpr size_t kMostPathsInStatus = 1000;

class LiveMirror final : public Mirror {
 public:
  LiveMirror(Link& link, MirrorOptions options)
      : link_(link),
        options_(std::move(options)),
        peer_(link, options_.sandbox_id, options_.workspace->root_path()) {
    peer_.mirror([this] { wakeup_.notify(); });
  }

  void warm_up() override {
    if (open_engine()) std::ignore = engine_->watch_host(sync::Depth::kBarrier);
  }

  Result<SyncReport> start(const SyncProgress& progress) override {
    if (!engine_) TRY(open_engine());
    engine_->set_root_is_home(link_.welcome().root_is_home());
    // An index scans all at first, and its watches hold from then on.
    SyncReport report = TRY(settle({.depth = sync::Depth::kBarrier, .meter = progress}));
    background_ = std::jthread([this](const std::stop_token& stop) { keep_flowing(stop); });
    return report;
  }

  Result<Turn> before_command() override {
    Permit engine;
    TRY(noting_failure(run_pass(engine, [this] { return engine_->push(); })));
    return Turn{peer_.connection(), engine_->undo_log().cut(), engine_->mark(),
                engine_->wipe_guard().removed_files()};
  }

  Result<SyncReport> after_command(const Turn& turn, bool exited) override {
    Permit engine;
    const Status settled = run_pass(engine, [&] {
      return engine_->settle({.depth = exited ? sync::Depth::kNone : sync::Depth::kBarrier,
                              .command_mark = turn.engine_mark});
    });
    if (!engine) return settled.error();
    const Status joined = engine_->undo_log().join_since(turn.first_undo_step);
    TRY(noting_failure(settled ? joined : settled));
    announce_removals(turn.removed_files);
    return take_report();
  }

  Result<SyncReport> sync(bool accept_deletes, const SyncProgress& progress) override {
    return settle({.accept_deletes = accept_deletes, .meter = progress});
  }

  Result<SyncReport> finish(const SyncProgress& progress) override {
    background_ = {};
    SyncReport report = TRY(sync(false, progress));
    Permit engine;
    TRY(run_pass(engine, [this] { return engine_->finish(); }));
    return report;
  }

  Result<SyncReport> undo() override {
    Permit engine = TRY(take_engine(Priority::kHigh));
    const size_t paths = TRY(engine_->undo());
    const Status sent = run_pass(engine, [this] { return engine_->deliver(); });
    SyncReport report{.notices = take_report().notices};
    report.notices.push_back(fmt::format("gave back {} path{}", paths, paths == 1 ? "" : "s"));
    if (!sent) report.notices.push_back("the sandbox is yet to follow: " + sent.error().message);
    return report;
  }

  nlohmann::json status() const override {
    const auto paths = [this](sync::Problem::Topic topic) {
      nlohmann::json list = nlohmann::json::array();
      for (const auto& [path, reason] : engine_->problems().list(topic, kMostPathsInStatus))
        list.push_back({{"path", printable(path.str())}, {"reason", reason}});
      return list;
    };
    using enum sync::Problem::Topic;
    const std::lock_guard lock(mutex_);
    return {{"pending", engine_->pending()}, {"undo_steps", engine_->undo_depth()},
            {"problem", problem_},           {"conflicts", paths(kConflict)},
            {"held", paths(kHeld)},          {"left_out", paths(kLeftOut)},
            {"unreadable", paths(kFailed)},  {"left_alone", paths(kLeftAlone)}};
  }

 private:
  // The background comes last, and so does a caller that is copying a large file.
  enum class Priority { kHigh, kLow, kBackground };

  Status open_engine() {
    engine_ = TRY(sync::Engine::open({.host = options_.workspace,
                                      .state_folder = options_.state_folder,
                                      .read_only = options_.read_only,
                                      .undo_quota = options_.undo_quota,
                                      .is_wanted = [this] { return callers_waiting_ > 0; }},
                                     peer_));
    return {};
  }

  Result<SyncReport> settle(const sync::Engine::Barrier& barrier) {
    Permit engine = TRY(take_engine(Priority::kHigh));
    const uint64_t removed_files = engine_->wipe_guard().removed_files();
    const Status settled = run_pass(engine, [&] { return engine_->settle(barrier); });
    if (engine) engine_->undo_log().cut();
    TRY(noting_failure(settled));
    if (!barrier.accept_deletes) announce_removals(removed_files);
    return take_report();
  }

  void announce_removals(uint64_t count_before) {
    const uint64_t files = engine_->wipe_guard().removed_files() - count_before;
    if (files <= sync::WipeGuard::kFreeLosses) return;
    engine_->problems().announce(fmt::format(
        "{} files were deleted or emptied on the host; `hermitfs undo` gives them back", files));
  }

  // Takes the engine, unless `engine` has it, and lends it to other callers whenever the pass
  // pauses. `engine` has it afterwards, unless the wait for it was interrupted.
  Status run_pass(Permit& engine, const std::function<Status()>& pass) {
    if (!engine) engine = TRY(take_engine(Priority::kHigh));
    for (;;) {
      Status status = pass();
      if (status.code() != sync::kPaused) return status;
      engine.reset();
      engine = TRY(take_engine(Priority::kLow));
    }
  }

  // The engine is the caller's for as long as it holds the result.
  Result<Permit> take_engine(Priority priority) {
    const bool is_urgent = priority == Priority::kHigh;
    std::unique_lock lock(mutex_);
    if (is_urgent) ++callers_waiting_;
    const Status free = wait_until(engine_freed_, lock, [&] {
      return !engine_taken_ && (is_urgent || callers_waiting_ == 0);
    });
    if (is_urgent) --callers_waiting_;
    TRY(free);
    engine_taken_ = true;
    return Permit(this, [this, priority](void*) {
      // A caller's pass may have taken hints off the watcher, or left something to do.
      if (priority != Priority::kBackground) wakeup_.notify();
      const std::lock_guard releasing(mutex_);
      engine_taken_ = false;
      engine_freed_.notify_all();
    });
  }

  Status noting_failure(Status status) {
    if (status.code() == EINTR || status.code() == sync::kPaused) return status;
    const std::string problem = status ? "" : status.error().message;
    const std::lock_guard lock(mutex_);
    if (!status && problem != problem_) spdlog::warn("sync failed: {}", problem);
    problem_ = problem;
    return status;
  }

  bool has_problem() const {
    const std::lock_guard lock(mutex_);
    return !problem_.empty();
  }

  SyncReport take_report() {
    auto [settled, notices] = engine_->problems().take_news();
    return {settled, std::move(notices)};
  }

  void keep_flowing(const std::stop_token& stop) {
    const InterruptScope scope([&] { return stop.stop_requested(); });
    const std::stop_callback wake(stop, [this] { wakeup_.notify(); });
    std::optional<Clock::time_point> due;
    for (Clock::duration retry = kFirstFlowRetry; !stop.stop_requested();) {
      await_work(due);
      pause(stop, kMirrorGatherTime + kGatherTimePerPath * engine_->pending(), false);
      wakeup_.clear();
      Status flowed;
      if (const Result<Permit> engine = take_engine(Priority::kBackground)) {
        flowed = flow_once();
        due = engine_->due();
      }
      if (flowed || flowed.code() == sync::kPaused) {
        retry = kFirstFlowRetry;
        continue;
      }
      pause(stop, retry, true);
      retry = std::min<Clock::duration>(2 * retry, kLastFlowRetry);
      due = Clock::now();
    }
  }

  // A link that rests is woken only for the host's changes, and not again after a failure: it may
  // cost money. One that is down calls when it is back.
  Status flow_once() {
    if (const Status watched = engine_->watch_host(); !watched) return noting_failure(watched);
    const LinkStatus::State state = link_.status().state;
    const bool wakes =
        state == LinkStatus::State::kResting && engine_->has_host_news() && !has_problem();
    return state == LinkStatus::State::kUp || wakes ? noting_failure(engine_->flow()) : Status();
  }

  void await_work(std::optional<Clock::time_point> due) const {
    std::array<pollfd, 2> events{{{wakeup_.fd(), POLLIN, 0}, {engine_->fd(), POLLIN, 0}}};
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(
        due.value_or(Clock::time_point()) - Clock::now());
    ::poll(events.data(), events.size(), due ? static_cast<int>(std::max(wait, 0ms).count()) : -1);
  }

  // With `until_mended`, it ends early once a caller's pass has succeeded.
  void pause(const std::stop_token& stop, Clock::duration time, bool until_mended) {
    std::unique_lock lock(mutex_);
    for (const auto end = Clock::now() + time; Clock::now() < end;) {
      if (stop.stop_requested() || (until_mended && problem_.empty())) return;
      engine_freed_.wait_until(lock, std::min(end, Clock::now() + 200ms));
    }
  }

  Link& link_;
  const MirrorOptions options_;
  EventFd wakeup_;  // calls the background
  SyncPeer peer_;
  std::unique_ptr<sync::Engine> engine_;  // from start() on; see take_engine()

  mutable std::mutex mutex_;  // guards the next three; never held during a pass
  bool engine_taken_ = false;
  std::atomic<size_t> callers_waiting_ = 0;  // a pass reads it without the lock
  std::string problem_;                      // why the latest pass failed
  std::condition_variable engine_freed_;

  std::jthread background_;
};

}  // namespace

Result<std::unique_ptr<Mirror>> Mirror::create(Link& link, MirrorOptions options) {
  TRY(make_private_folder(options.state_folder));
  // The engine runs on whichever thread calls it. With a heap for each, what one pass frees would
  // be of no use to the next, which costs a quarter more memory.
  ::mallopt(M_ARENA_MAX, 1);
  return std::make_unique<LiveMirror>(link, std::move(options));
}

}  // namespace hermitfs
