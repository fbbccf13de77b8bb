#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <shared_mutex>

#include "base/unique_fd.h"
#include "overlay/identities.h"
#include "tree/tree.h"

namespace hermitfs::overlay {

// The open files of a mirror mount. Their handles and locks follow them when they pass to another
// side. It must outlive the handles. Thread-safe.
class OverlayFiles {
 public:
  // What all handles of one file share.
  struct Shared {
    // Has the handles that are open now use `heir`. The caller holds `gate` alone.
    void follow(Side side, std::unique_ptr<File> heir);

    // Held shared by every call on a handle, and alone while the file passes to another side.
    std::shared_mutex gate;
    // These three change under both `gate` and `mutex`.
    std::unique_ptr<File> copy;
    Side side_of_copy = Side::kHost;
    int moves = 0;

    std::atomic<bool> has_writer = false;  // or has had one
    std::atomic<bool> is_written = false;  // set after each change of content

    Mutex mutex;
    // What the mount's locks are taken on, wherever the file goes: the file on this machine that it
    // was at the first lock. For one in the sandbox, a memory file stands in.
    UniqueFd lock_target GUARDED_BY(mutex);
    int moves_at_first_lock GUARDED_BY(mutex) = 0;
    std::shared_ptr<void> kept GUARDED_BY(mutex);  // see keep_while_open()
  };

  using Write = std::function<Status()>;
  using AroundWrite = std::function<Status(const RelPath& path, const Write& write)>;

  explicit OverlayFiles(Identities& identities) : identities_(identities) {}

  // `around` runs each write to a file that is named .gitignore by then. Set it before wrap().
  void on_rules_written(AroundWrite around) { around_rules_ = std::move(around); }
  // `flags` are those that it was opened with.
  Result<std::unique_ptr<File>> wrap(Side side, std::unique_ptr<File> file, const RelPath& path,
                                     int flags);
  // The names by which files are open. Some may lead to other files by now.
  std::set<RelPath> open_within(const RelPath& folder);
  void renamed(const RelPath& from, const RelPath& to);
  // These take the id that the mount shows.
  std::shared_ptr<Shared> share(const FileId& id);
  bool is_open(const FileId& id);
  void keep_while_open(const FileId& id, std::shared_ptr<void> something);

 private:
  class Handle;

  Status run_write(const FileId& id, const Write& write);

  Identities& identities_;
  AroundWrite around_rules_;
  Mutex mutex_;
  std::map<FileId, std::weak_ptr<Shared>> files_ GUARDED_BY(mutex_);
  std::map<FileId, RelPath> paths_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs::overlay
