#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <unordered_set>

#include "fs/event_queue.h"
#include "fs/replayer.h"
#include "fs/watch_scan.h"

namespace hermitfs {

// Lets programs that watch the mount with inotify hear of the Tree's events. A thread of its own
// finds out who watches what, and has the Replayer repeat the events that somebody wants. Nothing
// else waits for that thread. Thread-safe.
class EventRelay final : private EventSink {
 public:
  using Name = NodeTable::Name;

  EventRelay(Filesystem& filesystem, Tree& tree, const std::string& mountpoint);
  ~EventRelay() override { stop(); }

  // `device` is the mount's.
  void start(dev_t device);
  void stop();
  // Keeps off the mount for a second, since a replay under way makes it too busy to unmount.
  void pause();
  // Why watchers miss events now; empty if they do not.
  std::string problem() const;

  Replayer& replayer() { return replayer_; }
  // For each lookup. After one by a process that /proc hides from us, any folder may be watched.
  void note_caller(pid_t thread, uid_t user);

  // The mount's own changes, which the kernel reports by itself. This one runs `work`.
  template <class Work>
  auto change_names(std::initializer_list<Name> names, const Work& work) {
    const std::shared_ptr<void> own = begin_name_change(names);
    auto result = work();
    if (result) supersede(names);
    return result;
  }
  // This one lasts while its result lives.
  std::shared_ptr<void> change_file(NodeId node, EventSource::OwnCall call);

 private:
  struct Watches {
    WatchMasks masks;
    std::unordered_set<NodeId> folders;  // those that are watched, or lie above a watched node
  };

  void happened(const std::vector<PathEvent>& events) override;
  void review_watches() override;

  std::shared_ptr<void> begin_name_change(std::initializer_list<Name> names);
  void supersede(std::initializer_list<Name> names);
  void enqueue(const PathEvent& event) REQUIRES(mutex_);
  std::optional<NodeId> find_folder(const RelPath& path) const REQUIRES(mutex_);
  std::optional<Name> name_of(const RelPath& path) const REQUIRES(mutex_);
  uint32_t mask_of(NodeId node) const REQUIRES(mutex_);
  bool is_wanted(const NodeEvent& event) const REQUIRES(mutex_);
  void note_missed(const NodeEvent& event) REQUIRES(mutex_);

  // These run on the thread.
  void run(const std::stop_token& stop);
  void scan();
  bool relay_next();
  bool relay_missed();
  Status replay(const NodeEvent& event);
  Status replay_move(const NodeEvent& event, Replayer::Step step);
  NodeId find_former(const std::optional<Name>& name, bool is_folder);
  NodeId find_removed(const std::optional<Name>& name, bool is_folder);
  void record_outcome(const Status& outcome);

  Filesystem& filesystem_;
  NodeTable& nodes_;
  Tree& tree_;
  EventSource* const source_;  // may be null
  Replayer replayer_;
  dev_t device_ = 0;
  std::atomic<bool> has_hidden_callers_ = false;

  mutable Mutex mutex_;  // the sources' locks come before it, and the NodeTable's after
  std::condition_variable changed_;
  EventQueue queue_ GUARDED_BY(mutex_);
  // The nodes whose events were dropped, with the serial of the latest. Each is touched once.
  std::map<NodeId, uint64_t> missed_ GUARDED_BY(mutex_);
  // Folders by their new names, while their renames are queued.
  std::map<Name, NodeId> renamed_ GUARDED_BY(mutex_);
  Watches watches_ GUARDED_BY(mutex_);
  uint64_t last_serial_ GUARDED_BY(mutex_) = 0;
  uint64_t scanned_serial_ GUARDED_BY(mutex_) = 0;  // the last that came before the latest scan
  Clock::time_point next_scan_ GUARDED_BY(mutex_);
  std::optional<Clock::time_point> review_at_ GUARDED_BY(mutex_);
  Clock::time_point paused_until_ GUARDED_BY(mutex_);
  std::string problem_ GUARDED_BY(mutex_);

  std::jthread thread_;
};

}  // namespace hermitfs
