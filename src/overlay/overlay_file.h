#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <shared_mutex>
#include <vector>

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
    std::shared_ptr<void> kept GUARDED_BY(mutex);  // see keep_while_open()
  };

  // A handle that writes to a file on this machine.
  struct Writer {
    using Around = std::function<Status(const std::function<Status()>& write)>;
    RelPath path;
    Around around;  // if set, it runs each write
  };

  explicit OverlayFiles(Identities& identities) : identities_(identities) {}

  Result<std::unique_ptr<File>> wrap(Side side, std::unique_ptr<File> file,
                                     std::optional<Writer> writer);
  // The paths of the files that have had a Writer, and are still open.
  std::vector<RelPath> written_within(const RelPath& folder);
  void renamed(const RelPath& from, const RelPath& to);
  // These take the id that the mount shows.
  std::shared_ptr<Shared> share(const FileId& id);
  bool is_open(const FileId& id);
  void keep_while_open(const FileId& id, std::shared_ptr<void> something);

 private:
  Identities& identities_;
  Mutex mutex_;
  std::map<FileId, std::weak_ptr<Shared>> files_ GUARDED_BY(mutex_);
  std::map<FileId, RelPath> written_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs::overlay
