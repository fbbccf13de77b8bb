#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "agent/agent.h"
#include "base/worker.h"
#include "sync/replica.h"
#include "wire/sync_messages.h"

namespace hermitfs {

// The sandbox's side of mirror mode and of `pull`: a sync::Replica, on a thread of its own.
class SyncService final : public Service {
 public:
  explicit SyncService(Agent& agent);
  ~SyncService() override { ending_ = true; }

  void finish_requests(const std::function<void()>& done) override;
  void report_changes(const std::function<void()>& done) override;

 private:
  // On the loop's thread.
  template <class Request>
  void serve(Result<typename Request::Reply> (SyncService::*handler)(Request));
  bool has_root() const;
  msg::SyncFacts survey();
  void listen_to(std::shared_ptr<UniqueFd> watcher);
  void await_changes(std::optional<Clock::time_point> due);
  void check_at(Clock::time_point when);
  void hold_for_reseed(const std::function<void()>& done);
  void release_held();
  void post(std::function<void()> job);

  // On the worker's.
  Result<msg::SyncOpened> open(msg::SyncOpen request, std::shared_ptr<PinnedTree> tree,
                               const std::string& cache_path);
  Result<Done> close(msg::SyncClose);
  Result<Done> caught_up(msg::SyncCaughtUp);
  Result<sync::Report> look(msg::SyncLook request);
  Result<sync::Report> apply(msg::SyncApply request);
  Result<sync::Contents> read(msg::SyncRead request);
  Result<sync::Chunks> chunks(msg::SyncChunks request);
  Result<Done> admit(msg::SyncAdmit request);
  Status refresh(sync::Depth depth, std::vector<RelPath> doubted = {});
  void check();

  Agent& agent_;
  std::atomic<bool> ending_ = false;

  // The loop's.
  bool owes_news_ = false;
  std::shared_ptr<UniqueFd> watcher_;  // a duplicate, which outlives the session's own
  std::optional<Clock::time_point> next_check_;
  std::vector<std::function<void()>> held_;  // commands that wait for a new root to be seeded

  // The worker's.
  std::unique_ptr<sync::Replica> replica_;  // null between sessions
  uint64_t session_ = 0;
  bool mirrors_ = false;
  bool dirty_ = false;  // the host has been told, and has not looked yet

  Worker flusher_;  // waits for the disk, so that commands need not
  Worker worker_;
};

}  // namespace hermitfs
