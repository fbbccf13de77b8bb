#pragma once

#include <functional>
#include <map>
#include <memory>
#include <shared_mutex>

#include "base/unique_fd.h"
#include "overlay/identities.h"
#include "tree/tree.h"

namespace hermitfs::overlay {

// The open files of a mirror mount. Their handles follow them when a rename copies them to another
// side. It must outlive the handles. Thread-safe.
class OverlayFiles {
 public:
  // What all handles of one file share.
  struct Shared {
    // Held shared by every call on a handle, and alone while the file is copied.
    std::shared_mutex gate;
    std::unique_ptr<File> copy;  // once there is one, every handle uses it
    Side side_of_copy = Side::kHost;

    Mutex mutex;
    // The mount's file locks need a descriptor. For a file in the sandbox, this stands in.
    UniqueFd lock_target GUARDED_BY(mutex);
    std::function<void()> after_close GUARDED_BY(mutex);
  };

  explicit OverlayFiles(Identities& identities) : identities_(identities) {}

  Result<std::unique_ptr<File>> wrap(Side side, std::unique_ptr<File> file);
  // These take the id that the mount shows.
  std::shared_ptr<Shared> share(const FileId& id);
  bool is_open(const FileId& id);
  // Keeps `work` for as long as the file is open, and runs it within each close(2). False if the
  // file is not open.
  bool after_each_close(const FileId& id, std::function<void()> work);

 private:
  Identities& identities_;
  Mutex mutex_;
  std::map<FileId, std::weak_ptr<Shared>> files_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs::overlay
