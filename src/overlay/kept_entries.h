#pragma once

#include <condition_variable>
#include <memory>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "fs/local_changes.h"
#include "overlay/sides.h"
#include "tree/workspace_events.h"

namespace hermitfs::overlay {

// Decides which of the host's entries and listings the kernel may keep, and takes them back when
// the workspace, the rules or the sandbox's names change. Those are the ones that are steady (see
// Router::is_steady()) in a folder that inotify watches. `sides` must outlive it. Thread-safe.
class KeptEntries {
 public:
  explicit KeptEntries(Sides& sides);

  // Null for none.
  void report_to(LocalChanges* kernel);
  WorkspaceEvents& events() { return *events_; }

  // As Tree::stat() below the root, Tree::list() and Tree::watches_entries().
  Result<Attr> stat(const RelPath& path);
  Result<std::vector<Entry>> list(const RelPath& folder);
  bool watches_entries(const RelPath& folder) {
    return !folder.is_root() && events_->watches(folder);
  }

  // See LocalChanges::folders_within().
  NodeTable::Folders known_folders(const RelPath& top);

  // Reports every change so far.
  void catch_up();
  // Also those that inotify misses: through a memory map, or a hard link outside the workspace.
  void doubt_all();

 private:
  // Before anything is read that the kernel may keep. Returns the wall clock's time.
  int64_t note_use();
  bool watch_unchanged(const RelPath& folder, const Attr& shown, int64_t since_ns);
  void report_changes();
  void report(const RelPath& path, const WorkspaceEvents::Change& change) REQUIRES(mutex_);
  void check_rules();
  void run(const std::stop_token& stop);

  Sides& sides_;

  Mutex mutex_;  // held while changes are reported, so that none is half done when a report ends
  LocalChanges* kernel_ GUARDED_BY(mutex_) = nullptr;
  uint64_t rules_revision_ GUARDED_BY(mutex_) = 0;
  bool in_use_ GUARDED_BY(mutex_) = false;  // the kernel may be keeping something
  Clock::time_point last_use_ GUARDED_BY(mutex_);
  std::condition_variable woken_;

  const std::unique_ptr<WorkspaceEvents> events_;
  std::jthread thread_;
};

}  // namespace hermitfs::overlay
