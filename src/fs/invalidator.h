#pragma once

#include <atomic>
#include <condition_variable>
#include <set>
#include <thread>

#include "base/clock.h"
#include "fs/folder_cache.h"
#include "fs/node_table.h"

namespace hermitfs {

// The kernel's side of invalidation. Each call returns 0, or a negative errno.
class KernelNotifier {
 public:
  virtual ~KernelNotifier() = default;
  // Drops a node's attributes, and with `pages` its content too.
  virtual int invalidate_inode(NodeId node, bool pages) = 0;
  virtual int invalidate_entry(const NodeTable::Name& name) = 0;
  // Only has the name checked before its next use. Unlike dropping it, this does not show an open
  // file as "(deleted)" in /proc. Older kernels give -ENOSYS.
  virtual int expire_entry(const NodeTable::Name& name) = 0;
};

// Tells the kernel what to forget. The kernel may hold a notice up until one of our handlers has
// answered, so notices go from a thread of their own, for which no handler waits. The queue holds
// each node at most once, which bounds it under any flood.
class Invalidator final : public TreeObserver {
 public:
  Invalidator(NodeTable& nodes, KernelNotifier& kernel, TimeSource now = Clock::now)
      : nodes_(nodes), kernel_(kernel), now_(std::move(now)) {}
  ~Invalidator() override { stop(); }

  // Starts the thread, which calls deliver_due() whenever something is.
  void start() { thread_ = std::thread(&Invalidator::run, this); }
  void stop();
  void deliver_due();

  void name_changed(const RelPath& path) override;
  void entry_changed(const RelPath& path, bool own) override;
  void attributes_changed(const RelPath& path) override;
  void file_changed(const FileId& id, bool content) override;
  void watch_lost(const RelPath& folder) override;
  // As watch_lost(), for a folder that may have no name.
  void invalidate_subtree(NodeId folder);

  // For a handler, whose caller must not see the old ones. The kernel never holds this notice up.
  void drop_attributes_now(NodeId node);
  // Likewise, for a handler that no read or write can be waiting for.
  void drop_pages_now(NodeId node) { notify(node, true); }

  FolderCache& folders() { return folders_; }
  // Counts the changes above. What was looked up while the count moved must not be cached.
  uint64_t changes() const { return changes_; }
  // The kernel is being given pages whose change nobody would report. They go within a second.
  void expire_pages(NodeId node);
  // Around a read and its reply. The kernel takes a short read for the file's new end, unless a
  // notice about the file came meanwhile: then it shows zeros up to the old end. So notices wait.
  void begin_read(NodeId node);
  void end_read(NodeId node);
  // Around a call of the Replayer's helper, which holds folders' locks while it waits for us. A
  // notice about a name waits for such a lock in a way that no signal ends, which is for good
  // if the NoticeHelper is killed with us. The call also starts only after all notices so far.
  void begin_replay();
  void end_replay();
  // Has the kernel write out what was changed through memory maps.
  void write_back();
  // Returns once the kernel has taken all notices so far, and has dropped the expiring pages.
  void catch_up();

 private:
  friend class LocalChanges;

  struct Notices {
    std::set<NodeTable::Name> names;
    std::set<NodeTable::Name> doubted;  // names to be checked before their next use
    std::set<NodeTable::Name> misses;
    std::set<NodeId> subtrees;
    std::set<NodeId> attributes;
    std::set<NodeId> pages;
  };

  void queue(Notices notices);
  void queue_expiring() REQUIRES(mutex_);
  void await_queue(Lock& lock) REQUIRES(mutex_);
  // Makes the notices so far urgent. await_urgent() waits for those, but only until `limit` from
  // now.
  void hurry(Clock::duration limit);
  void await_urgent();
  void run();
  void deliver(Notices notices);
  int notify(NodeId node, bool pages);
  void await_replay();

  NodeTable& nodes_;
  KernelNotifier& kernel_;
  const TimeSource now_;
  FolderCache folders_{now_};
  std::atomic<uint64_t> changes_ = 0;

  Mutex mutex_;
  std::condition_variable changed_;
  Notices waiting_ GUARDED_BY(mutex_);
  uint64_t queued_ GUARDED_BY(mutex_) = 0;
  uint64_t delivered_ GUARDED_BY(mutex_) = 0;
  uint64_t urgent_ GUARDED_BY(mutex_) = 0;  // a value of `queued_`
  Clock::time_point urgent_wait_ends_ GUARDED_BY(mutex_);
  std::set<NodeId> expiring_ GUARDED_BY(mutex_);
  Clock::time_point expiry_ GUARDED_BY(mutex_);
  std::multiset<NodeId> reads_ GUARDED_BY(mutex_);
  std::condition_variable read_ended_;
  Clock::time_point read_wait_ends_ GUARDED_BY(mutex_);  // for the batch being delivered
  bool delivering_ GUARDED_BY(mutex_) = false;
  Clock::time_point replay_wait_ends_ GUARDED_BY(mutex_);  // past, unless a replay is under way
  bool stopped_ GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace hermitfs
