#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/history_requests.h"
#include "daemon/mount_request.h"
#include "history/mirror_recorder.h"
#include "remotesync/sync_peer.h"
#include "sandbox/sandbox.h"
#include "sync/engine.h"

namespace hermitfs {

// A mirror's history, and the requests that use it. The caller must have the engine, except where a
// member says otherwise.
class MirrorHistory final : private history::LiveSandbox {
 public:
  // Syncs both ways. After EINTR the caller may no longer have the engine.
  using RunBarrier = std::function<Status(bool accept_deletes)>;

  // `admit_loss` is asked before an agent removes a file through the mount.
  static Result<std::unique_ptr<MirrorHistory>> open(
      const Sandbox& sandbox, const MountRequest& request, std::shared_ptr<PinnedTree> workspace,
      SyncPeer& peer, std::function<Status(const RelPath&)> admit_loss);
  history::MirrorRecorder& recorder() { return *recorder_; }
  // The engine that was opened with recorder().
  void attach(sync::Engine& engine);
  // After the first sync.
  void start(bool root_is_home);

  // Returns the command's id. `words` is null for a job, which gets none.
  uint64_t begin(const std::vector<std::string>* words);
  // These three are for any thread. An end becomes a step at the next close_ended(), which is for
  // when its changes have been synced.
  void note_end(uint64_t id, std::vector<std::string> words, std::optional<int> status);
  void note_job_end(std::vector<std::string> words, std::optional<int> status) {
    note_end(0, std::move(words), status);
  }
  bool has_ended() const;
  void close_ended();
  // Closes every step.
  void cut();
  // As cut(), with what has changed on the host and, if the link `is_up`, what is held.
  Status close_steps(bool is_up);
  Status fetch_held();
  // After a pass, which may have seeded a root that was removed: gives the new one the sandbox's
  // work that the workspace lacks. It calls `barrier`, which must not pause, only if there is any.
  Status refill_root(const std::function<Status()>& barrier);
  // After a background pass. It gives way once `is_wanted` returns true.
  void tend(const std::function<bool()>& is_wanted);

  Result<HistoryReport> pull(const ctl::Pull& request, const RunBarrier& barrier,
                             ProgressSink& caller);
  Result<HistoryReport> undo(const ctl::Undo& request, const RunBarrier& barrier,
                             ProgressSink& caller);
  // For any thread.
  void add_status(nlohmann::json& report) const {
    requests_.add_status(report, recorder_->problem());
  }

 private:
  struct Ending {
    uint64_t id = 0;
    std::vector<std::string> words;
    std::optional<int> status;
  };

  MirrorHistory(std::unique_ptr<history::History> history, const Sandbox& sandbox,
                const MountRequest& request, std::shared_ptr<PinnedTree> workspace, SyncPeer& peer);

  sync::Source& source() override { return peer_; }
  Status apply(sync::Source& from, std::vector<sync::TransferItem>& items,
               const sync::TransferOptions& options,
               std::vector<sync::Outcome>& outcomes) override {
    return engine_->apply_to_sandbox(from, items, options, outcomes);
  }
  sync::ClockSkew clock_skew() override { return engine_->clock_skew(); }

  Status catch_up(history::Operation& operation, const RunBarrier& barrier, bool accept_deletes);
  Status revealing(history::Operation& operation, const std::vector<RelPath>& named,
                   const std::function<Status()>& work);
  Result<HistoryReport> finish(history::Operation& operation, const Status& outcome,
                               const RunBarrier& barrier,
                               const std::function<Status()>& before_sync);

  const std::unique_ptr<history::History> history_;
  const std::shared_ptr<PinnedTree> workspace_;
  const bool read_only_;
  SyncPeer& peer_;
  HistoryRequests requests_;
  std::unique_ptr<history::MirrorRecorder> recorder_;
  sync::Engine* engine_ = nullptr;
  std::vector<std::string> notices_;  // from before there was an engine to take them

  mutable Mutex mutex_;
  std::vector<Ending> endings_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs
