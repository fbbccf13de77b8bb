#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "daemon/history_requests.h"
#include "daemon/mount_request.h"
#include "history/copier.h"
#include "history/remote_recorder.h"
#include "remotesync/sync_peer.h"
#include "sandbox/sandbox.h"
#include "tree/write_listener.h"

namespace hermitfs {

// Remote mode's history, and the requests that use it. With a workspace, it records the sandbox's
// changes in the background. Without one it does nothing until a pull. Thread-safe; close the Link
// before destroying it.
class RemoteHistory final : private WriteListener {
 public:
  RemoteHistory(Link& link, const MountRequest& request, const Sandbox& sandbox);

  Status start(ProgressSink& user);
  // For the mount; null if nothing is recorded.
  WriteListener* listener() { return records_ ? this : nullptr; }

  // None of these three waits for the sandbox, beyond `run`.
  Result<int> record_command(const std::vector<std::string>& words,
                             const std::function<Result<int>()>& run);
  void begin_job();
  void end_job(std::vector<std::string> words, std::optional<int> status);

  // Returns once all that the sandbox has is recorded.
  Result<ctl::SyncResult> sync(ProgressSink& caller);
  void close_steps(ProgressSink& caller);
  Result<ctl::SyncResult> pull(const ctl::Pull& request, ProgressSink& caller);
  Result<ctl::SyncResult> push(const ctl::Push& request, ProgressSink& caller);
  Result<ctl::SyncResult> undo(const ctl::Undo& request, ProgressSink& caller);
  void add_status(nlohmann::json& report) const;
  // Records what is known to be missing, if the sandbox can be reached.
  void finish(ProgressSink& user);

 private:
  using Work = std::function<Status(history::Operation&)>;

  void on_write(const RelPath& path, bool below) override;
  void before_call(const RelPath& path) override;
  void after_call(const WriteCall& call) override { recorder_->after_call(call); }
  void on_close(const File& file) override { recorder_->on_close(file); }
  Result<Permit> take_turn();
  Status open(ProgressSink& user);
  Result<Rules> rules_for(const std::string& folder);
  Status catch_up(history::Operation& operation, const std::string& folder,
                  const std::vector<RelPath>& named);
  Result<ctl::SyncResult> operate(bool dry_run, ProgressSink& caller, const Work& work);
  void await_session();
  void record_in_background(const std::stop_token& stop);
  std::optional<Clock::time_point> cut_when_due();
  Status note_outcome(Status status);

  Link& link_;
  const MountRequest& request_;
  const Sandbox& sandbox_;
  const bool records_;
  EventFd wakeup_;
  SyncPeer peer_;

  // Set by open(), and then used by whoever has the turn, as far as they are not thread-safe.
  std::unique_ptr<history::History> history_;
  std::shared_ptr<PinnedTree> workspace_;
  std::optional<HistoryRequests> requests_;
  std::optional<history::RemoteRecorder> recorder_;
  std::atomic<bool> is_open_ = false;

  std::atomic<uint64_t> last_command_ = 0;
  std::atomic<int> commands_ = 0;  // that are running
  std::atomic<int> jobs_ = 0;
  std::atomic<Clock::time_point> last_write_{};

  // Used by the background thread alone.
  std::optional<Clock::time_point> changed_since_;
  Clock::time_point last_cut_;
  Clock::duration cut_interval_ = history::kQuietStepTime;

  mutable Mutex mutex_;
  std::condition_variable changed_;
  bool turn_taken_ GUARDED_BY(mutex_) = false;
  std::string problem_ GUARDED_BY(mutex_);  // empty if the latest recording succeeded

  std::optional<history::Copier> copier_;
  std::jthread background_;
};

}  // namespace hermitfs
