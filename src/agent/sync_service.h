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
  void serve(std::function<Result<typename Request::Reply>(Request)> handler);
  bool has_root() const;
  msg::SyncFacts probe();
  void listen_to(std::shared_ptr<UniqueFd> watcher);
  void await_changes(std::optional<Clock::time_point> due);
  void poll_at(Clock::time_point when);
  void hold_for_reseed(const std::function<void()>& done);
  void release_held();
  void post(std::function<void()> job);

  // On the worker's thread.
  Result<msg::SyncOpened> open(msg::SyncOpen request, std::shared_ptr<PinnedTree> tree,
                               const std::string& cache_path);
  Status close();
  Status caught_up();
  Result<sync::Report> scan(msg::SyncScan request);
  Result<sync::Report> apply(msg::SyncApply request);
  Status refresh(sync::ScanMode scan_mode, std::vector<RelPath> rehash = {});
  void poll_changes();

  Agent& agent_;
  std::atomic<bool> ending_ = false;

  // Used only on the loop's thread.
  bool reports_changes_ = false;       // the latest session is a mirror's
  std::shared_ptr<UniqueFd> watcher_;  // a duplicate, which outlives the session's own
  std::optional<Clock::time_point> next_poll_;
  std::vector<std::function<void()>> held_;  // commands that wait for a new root to be seeded

  // Used only on the worker's thread.
  std::unique_ptr<sync::Replica> replica_;  // null between sessions
  uint64_t session_ = 0;
  bool mirrors_ = false;
  bool dirty_ = false;  // the host was sent SyncDirty, and has not scanned since

  Worker flusher_;  // waits for the disk, so that commands need not
  Worker worker_;
};

}  // namespace hermitfs
