#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "base/clock.h"
#include "fs/node_table.h"

struct fuse_session;

namespace hermitfs {

// Tells the kernel what to forget. The kernel may hold a notice up until one of our handlers has
// answered, so notices go from a thread of their own, for which no handler waits. The queue holds
// each node at most once, which bounds it under any flood.
class Invalidator final : public TreeObserver {
 public:
  explicit Invalidator(NodeTable& nodes) : nodes_(nodes) {}
  ~Invalidator() override { stop(); }

  void start(fuse_session* session);
  void stop();

  void name_changed(const RelPath& path) override;
  void attributes_changed(const RelPath& path) override;
  void file_changed(const FileId& id, bool content) override;
  void watch_lost(const RelPath& folder) override;

  // For a handler, whose caller must not see the old ones. The kernel never holds this notice up.
  void drop_attributes_now(NodeId node);
  // Likewise, for a handler that no read or write can be waiting for.
  void drop_pages_now(NodeId node) { notify(node, 0); }

  // Moves with each of the above. What was looked up while it moved must not be cached.
  uint64_t changes() const { return changes_; }
  // The kernel is being given pages whose change nobody would report. They go within a second.
  void expire_pages(NodeId node);
  // Around a read and its reply. The kernel takes a short read for the file's new end, unless a
  // notice about the file came meanwhile: then it shows zeros up to the old end. So notices wait.
  void begin_read(NodeId node);
  void end_read(NodeId node);
  // Has the kernel write out what was changed through memory maps.
  void write_back();
  // Returns once the kernel has taken all notices so far, and has dropped the expiring pages.
  void catch_up();

 private:
  struct Notices {
    std::set<NodeTable::Name> names;
    std::set<NodeId> subtrees;
    std::set<NodeId> attributes;
    std::set<NodeId> pages;
  };

  template <class Edit>
  void queue(const Edit& edit);
  void await_queue(std::unique_lock<std::mutex>& lock);
  void run();
  void deliver(Notices notices);
  void drop_attributes(NodeId node);
  // Of the attributes, and of the pages from `offset` on if that is not negative.
  int notify(NodeId node, off_t offset);

  NodeTable& nodes_;
  fuse_session* session_ = nullptr;
  std::atomic<uint64_t> changes_ = 0;

  std::mutex mutex_;  // guards the rest
  std::condition_variable changed_;
  Notices waiting_;
  uint64_t queued_ = 0;
  uint64_t delivered_ = 0;
  std::set<NodeId> expiring_;
  Clock::time_point expiry_;
  std::map<NodeId, int> reads_;
  std::condition_variable read_ended_;
  Clock::time_point patience_ends_;  // with reads, for the batch being delivered
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace hermitfs
