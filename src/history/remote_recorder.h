#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "history/command_steps.h"
#include "history/mount_writes.h"
#include "history/sandbox_ignores.h"
#include "history/target.h"
#include "history/write_log.h"
#include "sync/peer.h"

namespace hermitfs::history {

// Feeds the history from a sync session of its own. At each *mark*, such as the start or the end of
// a command, the agent takes a snapshot of what has changed. Each snapshot becomes a step.
//
// mark() and the members near it are for any thread, and never wait. The others are for one thread
// at a time.
class RemoteRecorder final : public LiveSandbox {
 public:
  struct Options {
    std::shared_ptr<PinnedTree> workspace;  // null for none: it then keeps no steps and no bytes
    bool agent_writes = false;              // writes through the mount count like a command's
  };

  struct Mark {
    enum class Kind { kCut, kCommandStart, kCommandEnd };

    Kind kind = Kind::kCut;
    uint64_t command = 0;  // see CommandSteps
    std::vector<std::string> words;
    std::optional<int> status;
  };

  RemoteRecorder(History& history, sync::Peer& peer, Options options)
      : history_(history), peer_(peer), options_(std::move(options)), commands_(history) {}

  // Returns whether the request is on its way. If not, it is made once a session is open.
  bool mark(Mark mark);
  void note_write(const RelPath& path, bool below);
  // As a WriteListener's.
  void before_call(const RelPath& path);
  void after_call(const WriteCall& call);
  void on_close(const File& file);
  // Whether it knows of changes that are not recorded.
  bool is_behind() const;
  bool has_marks() const;
  bool has_unrecorded_command() const;
  bool has_writes() const;
  // Whether record_ignored() has work to do.
  bool has_ignored() const { return ignores_.has_once_recorded(); }
  // Whether any version has found no room in the history.
  bool has_lacked_room() const { return has_lacked_room_; }
  // For a Copier: has advance() fetch these as far as there is room to spare.
  void fetch_later(Nodes versions);

  // Records the snapshots that have come. It opens a session if there is none under these rules.
  Status advance(const Rules& rules, const sync::OnProgress& progress = nullptr);
  // Returns once all that the sandbox has now is recorded.
  Status catch_up(const Rules& rules, sync::ScanMode scan_mode, const sync::OnProgress& progress);
  // Brings up to date the paths that were recorded until the sandbox's own files left them out. A
  // restore has them then, and a pull still leaves them out.
  Status record_ignored(const Rules& rules, const sync::OnProgress& progress);
  // Fetches the pending versions that the store lacks, and returns those that found no room.
  Result<std::vector<std::pair<RelPath, Error>>> fetch_pending(const sync::OnProgress& progress);

  sync::Source& source() override { return peer_; }
  Status apply(sync::Source& from, std::vector<sync::TransferItem>& items,
               const sync::TransferOptions& options, std::vector<sync::Outcome>& outcomes) override;
  Status resume(const OpenStep& step) override;
  sync::ClockSkew clock_skew() override { return clock_skew_; }

 private:
  struct Queued {
    Mark mark;
    uint64_t number = 0;
    MountWrites writes;  // since the mark before
    bool is_sent = false;
    std::shared_ptr<const WrittenFiles> written;
  };

  bool queue(Mark mark, sync::ScanMode scan_mode, bool awaited);
  Status ending_session(Status status);
  Status open(const Rules& rules);
  Status read_reports();
  Status take(sync::Report report);
  Status record_listing();
  Status record_interrupted();
  Status record_snapshot(uint64_t number, bool is_late);
  Status store_bytes(const Nodes& nodes);

  History& history_;
  sync::Peer& peer_;
  const Options options_;
  CommandSteps commands_;
  SandboxIgnores ignores_{history_};
  std::optional<Rules> rules_;  // of the open session
  sync::ClockSkew clock_skew_;
  sync::OnProgress progress_;

  // What has been reported since the last snapshot.
  Nodes updates_;
  uint64_t received_ = 0;  // roughly, in bytes of memory
  sync::InlineContents inline_contents_;
  size_t inline_bytes_ = 0;
  bool is_listing_ = false;            // the tree is not yet known, so updates are nobody's changes
  bool is_reopened_ = false;           // the updates may show what a lost session has applied
  bool has_kept_bytes_ = false;        // the agent has, for the updates so far
  const OpenStep* resumed_ = nullptr;  // see resume()
  std::atomic<bool> has_large_tree_ = false;
  std::atomic<bool> has_lacked_room_ = false;

  mutable Mutex mutex_;
  std::deque<Queued> marks_ GUARDED_BY(mutex_);
  uint64_t last_mark_ GUARDED_BY(mutex_) = 0;
  MountWrites writes_ GUARDED_BY(mutex_);
  WriteLog write_log_ GUARDED_BY(mutex_);
  Nodes wanted_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs::history
