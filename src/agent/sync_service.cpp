#include "agent/sync_service.h"

#include <fcntl.h>
#include <poll.h>

#include "base/interrupt.h"
#include "sync/flush.h"

namespace hermitfs {
namespace {

// Changes gather for this long before the host hears of them, so a short command's go with its
// exit.
constexpr auto kGatherTime = 200ms;
constexpr auto kTimeToMakeRoot = 15s;

Error no_session() { return {ESTALE, "the sandbox's workspace was replaced"}; }

}  // namespace

SyncService::SyncService(Agent& agent) : agent_(agent) {
  Server& server = agent_.server();
  server.handle<msg::SyncSurvey>([this](msg::SyncSurvey) { return survey(); });
  server.handle_later<msg::SyncOpen>(
      [this](msg::SyncOpen request, const Server::Respond<msg::SyncOpened>& respond) {
        const auto tree = agent_.tree();
        if (!tree || (*tree)->root_id() != request.root) return respond(no_session());
        const std::string cache =
            agent_.state_folder() + "/digests-" + Digest::of(agent_.root_path()).hex();
        owes_news_ = request.mirrors;
        post([=, this] { respond(open(request, *tree, cache)); });
      });
  serve(&SyncService::close);
  serve(&SyncService::caught_up);
  serve(&SyncService::look);
  serve(&SyncService::apply);
  serve(&SyncService::read);
  serve(&SyncService::chunks);
  serve(&SyncService::admit);
  server.handle_later<msg::SyncFlush>([this](msg::SyncFlush request,
                                             const Server::Respond<Done>& respond) {
    post([=, this] {
      if (!replica_) return respond(no_session());
      flusher_.post([respond, flush = replica_->flush_job(request.paths)] { respond(flush()); });
    });
  });
}

template <class Request>
void SyncService::serve(Result<typename Request::Reply> (SyncService::*handler)(Request)) {
  agent_.server().handle_later<Request>([this, handler](Request request, auto respond) {
    post([this, handler, request = std::move(request), respond]() mutable {
      if (!replica_) return respond(no_session());
      respond((this->*handler)(std::move(request)));
    });
  });
}

void SyncService::finish_requests(const std::function<void()>& done) {
  if (owes_news_ && (!held_.empty() || !has_root())) return hold_for_reseed(done);
  worker_.idle() ? done() : worker_.post(done);
}

// The host sent this command before it could know that the root is gone.
void SyncService::hold_for_reseed(const std::function<void()>& done) {
  held_.push_back(done);
  agent_.server().emit(msg::SyncDirty{});
  agent_.loop().after(kTimeToMakeRoot, [this] {
    if (!has_root()) release_held();
  });
}

void SyncService::release_held() {
  for (const std::function<void()>& done : std::exchange(held_, {})) done();
}

bool SyncService::has_root() const {
  const auto tree = agent_.tree();
  return tree && sync::check_not_removed(**tree);
}

void SyncService::report_changes(const std::function<void()>& done) {
  if (!owes_news_) return done();
  post([this, done] {
    if (replica_ && mirrors_) {
      // After a failure the host is made to ask for more, and so learns of it.
      sync::Report report{.more = true};
      if (refresh(sync::Depth::kCommand)) {
        report = replica_->take_findings();
        replica_->enclose_contents(report);
      }
      if (!report.empty()) agent_.server().emit(msg::SyncNews{session_, std::move(report)});
    }
    done();
  });
}

msg::SyncFacts SyncService::survey() {
  msg::SyncFacts facts{.clock_ns = wall_clock_ns()};
  if (has_root()) {
    const std::shared_ptr<PinnedTree> tree = *agent_.tree();
    facts.root = tree->root_id();
    facts.lineage = sync::Lineage::of(tree->root_path());
  }
  return facts;
}

void SyncService::listen_to(std::shared_ptr<UniqueFd> watcher) {
  if (watcher_) agent_.loop().unwatch(watcher_->get());
  watcher_ = std::move(watcher);
}

void SyncService::await_changes(std::optional<Clock::time_point> due) {
  if (due) check_at(std::max(*due, Clock::now() + kGatherTime));
  if (!watcher_ || !*watcher_) return;
  agent_.loop().watch(watcher_->get(), POLLIN, [this] {
    agent_.loop().unwatch(watcher_->get());
    check_at(Clock::now() + kGatherTime);
  });
}

void SyncService::check_at(Clock::time_point when) {
  if (next_check_ && *next_check_ <= when) return;
  next_check_ = when;
  agent_.loop().after(when - Clock::now(), [this, when] {
    if (next_check_ != when) return;
    next_check_.reset();
    post([this] { check(); });
  });
}

void SyncService::post(std::function<void()> job) {
  worker_.post([this, job = std::move(job)] {
    const InterruptScope scope([this] { return ending_.load(); });
    if (!ending_) job();
  });
}

Result<msg::SyncOpened> SyncService::open(msg::SyncOpen request, std::shared_ptr<PinnedTree> tree,
                                          const std::string& cache_path) {
  if (request.believed.sums.empty()) return Error{EPROTO, "a summary has no buckets"};
  replica_.reset();
  replica_ = std::make_unique<sync::Replica>(
      std::move(tree), TRY(Rules::compile(std::move(request.rules))), cache_path, nullptr);
  session_ = request.session;
  mirrors_ = request.mirrors;
  dirty_ = false;
  sync::Index& index = replica_->index();
  std::shared_ptr<UniqueFd> watcher;
  if (mirrors_) watcher = std::make_shared<UniqueFd>(::fcntl(index.fd(), F_DUPFD_CLOEXEC, 0));
  agent_.loop().post([this, watcher] { listen_to(watcher); });
  TRY(refresh(sync::Depth::kThorough));

  sync::Summary actual{std::vector<uint64_t>(request.believed.sums.size())};
  for (const auto& [path, record] : index.records()) actual.add(path, record.node);
  std::erase_if(index.changed(),
                [&](const RelPath& path) { return !actual.differs_at(path, request.believed); });
  return msg::SyncOpened{std::move(actual), replica_->take_findings(), sync::boot_of(index.tree())};
}

Result<Done> SyncService::close(msg::SyncClose) {
  replica_.reset();
  agent_.loop().post([this] { listen_to(nullptr); });
  return {};
}

Result<Done> SyncService::caught_up(msg::SyncCaughtUp) {
  TRY(sync::check_not_removed(replica_->index().tree()));
  agent_.loop().post([this] { release_held(); });
  return {};
}

Result<sync::Report> SyncService::look(msg::SyncLook request) {
  dirty_ = false;
  TRY(refresh(request.depth, std::move(request.doubted)));
  sync::Report report = replica_->take_findings();
  if (request.depth != sync::Depth::kNone) replica_->enclose_contents(report);
  return report;
}

Result<sync::Report> SyncService::apply(msg::SyncApply request) {
  TRY(agent_.server().fenced([&] { return replica_->apply(std::move(request.steps)); }));
  // Applying takes hints off the watcher, so its descriptor no longer tells of them.
  agent_.loop().post([this] { check_at(Clock::now() + kGatherTime); });
  return replica_->take_outcomes();
}

Result<sync::Contents> SyncService::read(msg::SyncRead request) {
  return replica_->read(std::move(request.extents)).take();
}

Result<sync::Chunks> SyncService::chunks(msg::SyncChunks request) {
  return replica_->chunks(request.query).take();
}

Result<Done> SyncService::admit(msg::SyncAdmit request) {
  return replica_->admit(request.first).take();
}

// A failure ends the session.
Status SyncService::refresh(sync::Depth depth, std::vector<RelPath> doubted) {
  if (depth == sync::Depth::kNone) return {};
  if (const Status looked = replica_->look(depth, std::move(doubted)); !looked) {
    std::ignore = close({});
    return looked.error().within("in the sandbox");
  }
  if (!mirrors_) return {};
  agent_.loop().post([this, due = replica_->index().due()] { await_changes(due); });
  return agent_.server().fenced([this] {
    replica_->reclaim_drafts();
    return Status();
  });
}

void SyncService::check() {
  if (!replica_ || !mirrors_) return;
  const bool calm = refresh(sync::Depth::kQuiet) && replica_->index().changed().empty();
  if (!calm && !std::exchange(dirty_, true)) agent_.server().emit(msg::SyncDirty{});
}

}  // namespace hermitfs
