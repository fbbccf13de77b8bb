#include <fcntl.h>
#include <poll.h>

#include <atomic>
#include <optional>

#include "agent/mirror_seed.h"
#include "agent/services.h"
#include "agent/snapshots.h"
#include "base/interrupt.h"
#include "base/worker.h"
#include "sync/flush.h"
#include "sync/replica.h"
#include "wire/sync_messages.h"

namespace hermitfs {
namespace {

// Changes gather for this long before the host is told, so a short command's go with its exit.
constexpr auto kGatherTime = 200ms;
constexpr auto kTimeToMakeRoot = 15s;
// A snapshot of a few files takes under a millisecond. A command waits for it, so that the two
// are not mixed up. Unless it is to be exact, that wait ends once the worker has been busy for this
// long, and there is none for polled folders.
constexpr auto kLongestWaitForSnapshot = 100ms;
constexpr auto kSlowPoll = 2ms;

Error no_session() { return {ESTALE, "the remote folder was replaced"}; }

class SyncService final : public Service {
 public:
  explicit SyncService(Agent& agent) : agent_(agent) {
    Server& server = agent_.server();
    server.handle<msg::SyncProbe>([this](msg::SyncProbe) { return probe(); });
    server.handle_later<msg::SyncOpen>(
        [this](msg::SyncOpen request, const Server::Respond<msg::SyncOpened>& respond) {
          const auto tree = agent_.tree();
          if (!tree || (*tree)->root_id() != request.root) return respond(no_session());
          const std::string cache = agent_.digest_cache_path();
          reports_changes_ = request.mirrors;
          takes_snapshots_ = !request.mirrors;
          post([=, this] { respond(open(request, *tree, cache)); });
        });
    serve<msg::SyncClose>([this](auto) { return close(); });
    serve<msg::SyncCaughtUp>([this](auto) { return caught_up(); });
    server.handle_later<msg::SyncScan>([this](msg::SyncScan request, auto respond) {
      if (request.exact) ++exact_snapshots_;
      post([=, this, early_starts = early_starts_.load()] {
        respond(replica_ ? scan(request, early_starts) : no_session());
        if (request.exact) --exact_snapshots_;
      });
    });
    serve<msg::SyncApply>([this](auto request) { return apply(std::move(request)); });
    serve<msg::SyncStage>([this](auto request) { return stage(std::move(request)); });
    serve<msg::SyncPublishStage>([this](auto) { return publish_stage(); });
    serve<msg::SyncRead>(
        [this](auto request) { return snapshots_.read(*replica_, request.extents); });
    serve<msg::SyncChunks>(
        [this](auto request) { return snapshots_.chunks(*replica_, request.query); });
    serve<msg::SyncRelease>(
        [this](auto request) { return snapshots_.release(request.snapshot), Status(); });
    serve<msg::SyncPrecheck>(
        [this](auto request) { return replica_->precheck(request.first).take(); });
    server.handle_later<msg::SyncFlush>([this](msg::SyncFlush request,
                                               const Server::Respond<Done>& respond) {
      post([=, this] {
        if (!replica_) return respond(no_session());
        flusher_.post([respond, flush = replica_->flush_job(request.paths)] { respond(flush()); });
      });
    });
  }

  ~SyncService() override { ending_ = true; }

  void finish_requests(const std::function<void()>& done) override {
    if (reports_changes_ && (!held_.empty() || !has_root())) return hold_for_reseed(done);
    if (worker_.idle()) return done();
    takes_snapshots_&& exact_snapshots_ == 0 ? wait_briefly(done) : worker_.post(done);
  }

  void report_changes(const std::function<void()>& done) override {
    if (!reports_changes_) return done();
    post([this, done] {
      if (replica_) {
        // After a failed scan, `more` makes the host ask again, and so learn of the failure.
        sync::Report report{.more = true};
        if (refresh(sync::ScanMode::kCommand)) {
          report = replica_->take_updates();
          replica_->attach_contents(report);
        }
        if (!report.empty()) agent_.server().emit(msg::SyncUpdates{session_, std::move(report)});
      }
      done();
    });
  }

 private:
  // On the loop's thread.
  template <class Request>
  void serve(std::function<Result<typename Request::Reply>(Request)> handler) {
    agent_.server().handle_later<Request>([this, handler](Request request, auto respond) {
      post([this, handler, request = std::move(request), respond]() mutable {
        if (!replica_) return respond(no_session());
        respond(handler(std::move(request)));
      });
    });
  }

  bool has_root() const {
    const auto tree = agent_.tree();
    return tree && sync::check_not_removed(**tree);
  }

  msg::SyncFacts probe() {
    msg::SyncFacts facts{.clock_ns = wall_clock_ns()};
    if (has_root()) {
      const std::shared_ptr<PinnedTree> tree = *agent_.tree();
      facts.root = tree->root_id();
      facts.location = sync::FolderLocation::of(tree->root_path());
    }
    return facts;
  }

  void listen_to(std::shared_ptr<UniqueFd> watcher) {
    if (watcher_) agent_.loop().unwatch(watcher_->get());
    watcher_ = std::move(watcher);
  }

  void await_changes(std::optional<Clock::time_point> due) {
    if (due) poll_at(std::max(*due, Clock::now() + kGatherTime));
    if (!watcher_ || !*watcher_) return;
    agent_.loop().watch(watcher_->get(), POLLIN, [this] {
      agent_.loop().unwatch(watcher_->get());
      poll_at(Clock::now() + kGatherTime);
    });
  }

  void poll_at(Clock::time_point when) {
    if (next_poll_ && *next_poll_ <= when) return;
    next_poll_ = when;
    agent_.loop().after(when - Clock::now(), [this, when] {
      if (next_poll_ != when) return;
      next_poll_.reset();
      post([this] { poll_changes(); });
    });
  }

  // Holds a command that the host sent before it could know that the root is gone.
  void hold_for_reseed(const std::function<void()>& done) {
    held_.push_back(done);
    agent_.server().emit(msg::SyncDirty{});
    agent_.loop().after(kTimeToMakeRoot, [this] {
      if (!has_root()) release_held();
    });
  }

  void wait_briefly(const std::function<void()>& done) {
    const auto go = [this, done, gone = std::make_shared<std::atomic<bool>>()](bool is_early) {
      if (gone->exchange(true)) return;
      if (is_early) ++early_starts_;
      done();
    };
    const Clock::duration wait = busy_since_ + kLongestWaitForSnapshot - Clock::now();
    if (polls_slowly_ || wait <= 0s) return go(true);
    worker_.post([go] { go(false); });
    agent_.loop().after(wait, [go] { go(true); });
  }

  void release_held() {
    for (const std::function<void()>& done : std::exchange(held_, {})) done();
  }

  void post(std::function<void()> job) {
    if (worker_.idle()) busy_since_ = Clock::now();
    worker_.post([this, job = std::move(job)] {
      const InterruptScope scope([this] { return ending_.load(); });
      if (!ending_) job();
    });
  }

  // On the worker's thread.
  Result<msg::SyncOpened> open(msg::SyncOpen request, std::shared_ptr<PinnedTree> tree,
                               const std::string& cache_path) {
    if (request.assumed.sums.empty()) return Error{EPROTO, "a summary has no buckets"};
    seed_.reset();
    replica_.reset();
    if (request.mirrors) Stage::remove_abandoned_hidden(tree->root_path());
    replica_ = std::make_unique<sync::Replica>(
        std::move(tree), TRY(Rules::compile(std::move(request.rules))), cache_path, nullptr);
    session_ = request.session;
    snapshots_ = {};
    dirty_ = false;
    sync::Index& index = replica_->index();
    const auto watcher = std::make_shared<UniqueFd>(::fcntl(index.fd(), F_DUPFD_CLOEXEC, 0));
    agent_.loop().post([this, watcher] { listen_to(watcher); });
    TRY(refresh(sync::ScanMode::kFull));

    sync::BucketSums actual{std::vector<uint64_t>(request.assumed.sums.size())};
    for (const auto& [path, record] : index.records()) actual.add(path, record.node);
    std::erase_if(index.changed(),
                  [&](const RelPath& path) { return !actual.differs_at(path, request.assumed); });
    sync::Report report = replica_->take_updates();
    is_listing_ = report.more;
    return msg::SyncOpened{std::move(actual), std::move(report), sync::boot_of(index.tree())};
  }

  Status close() {
    snapshots_ = {};
    seed_.reset();
    replica_.reset();
    agent_.loop().post([this] { listen_to(nullptr); });
    return {};
  }

  Status caught_up() {
    TRY(sync::check_not_removed(replica_->index().tree()));
    agent_.loop().post([this] { release_held(); });
    return {};
  }

  // `early_starts` is the count from when the request came.
  Result<sync::Report> scan(msg::SyncScan request, uint64_t early_starts) {
    dirty_ = false;
    const auto start = Clock::now();
    TRY(refresh(request.scan_mode, std::move(request.rehash)));
    if (request.snapshot != 0) {
      polls_slowly_ = Clock::now() - start > kSlowPoll && replica_->index().due();
      // The rest of a first listing may be the whole tree, which is too much to copy.
      const bool may_copy = !std::exchange(is_listing_, false) && request.exact;
      snapshots_.take(*replica_, {request.snapshot, early_starts_ != early_starts,
                                  may_copy ? agent_.state_folder() : ""});
    }
    if (std::optional<sync::Report> queued = snapshots_.next_report()) return std::move(*queued);
    sync::Report report = replica_->take_updates();
    is_listing_ &= report.more;
    if (request.scan_mode != sync::ScanMode::kNone) replica_->attach_contents(report);
    return report;
  }

  Result<sync::Report> apply(msg::SyncApply request) {
    TRY(agent_.server().fenced([&] { return replica_->apply(std::move(request.deltas)); }));
    // Applying drains the watcher, so its descriptor will not wake the loop for those hints.
    agent_.loop().post([this] { poll_at(Clock::now() + kGatherTime); });
    return replica_->take_outcomes();
  }

  // A stage is no part of the workspace, so writing there need not be fenced against a newer agent.
  Result<sync::Report> stage(msg::SyncStage request) {
    if (!seed_) seed_.emplace(replica_->index());
    TRY(seed_->add(std::move(request.deltas)));
    return sync::Report();
  }

  Result<sync::Report> publish_stage() {
    if (seed_) TRY(agent_.server().fenced([this] { return seed_->publish(); }));
    seed_.reset();
    return sync::Report();
  }

  // A failure ends the session.
  Status refresh(sync::ScanMode scan_mode, std::vector<RelPath> rehash = {}) {
    if (scan_mode == sync::ScanMode::kNone) return {};
    if (const Status scanned = replica_->scan(scan_mode, std::move(rehash)); !scanned) {
      std::ignore = close();
      return scanned.error().within("in the sandbox");
    }
    agent_.loop().post([this, due = replica_->index().due()] { await_changes(due); });
    return agent_.server().fenced([this] {
      replica_->remove_abandoned();
      return Status();
    });
  }

  void poll_changes() {
    if (!replica_) return;
    const bool unchanged =
        refresh(sync::ScanMode::kBackground) && replica_->index().changed().empty();
    if (!unchanged && !std::exchange(dirty_, true)) agent_.server().emit(msg::SyncDirty{});
  }

  Agent& agent_;
  std::atomic<bool> ending_ = false;
  std::atomic<uint64_t> early_starts_ = 0;   // commands that have not waited for the worker
  std::atomic<size_t> exact_snapshots_ = 0;  // that are yet to be taken
  std::atomic<bool> polls_slowly_ = false;

  // Used only on the loop's thread.
  bool reports_changes_ = false;       // the latest session is a mirror's
  bool takes_snapshots_ = false;       // it is remote mode's
  Clock::time_point busy_since_;       // of the worker
  std::shared_ptr<UniqueFd> watcher_;  // a duplicate, which outlives the session's own
  std::optional<Clock::time_point> next_poll_;
  std::vector<std::function<void()>> held_;  // commands that wait for a new root to be seeded

  // Used only on the worker's thread.
  std::unique_ptr<sync::Replica> replica_;  // null between sessions
  std::optional<MirrorSeed> seed_;
  uint64_t session_ = 0;
  Snapshots snapshots_;
  bool is_listing_ = false;  // the session's first updates have not all been taken
  bool dirty_ = false;       // the host was sent SyncDirty, and has not scanned since

  Worker flusher_;  // waits for the disk, so that commands need not
  Worker worker_;
};

}  // namespace

std::unique_ptr<Service> make_sync_service(Agent& agent) {
  return std::make_unique<SyncService>(agent);
}

}  // namespace hermitfs
