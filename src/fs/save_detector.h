#pragma once

#include <sys/types.h>

#include <deque>
#include <optional>
#include <unordered_map>

#include "base/mutex.h"
#include "base/rel_path.h"
#include "tree/attr.h"

namespace hermitfs {

// Tells a save from other renames, so that the new file can inherit the old one's owner. Programs
// would see to that themselves, but the mount shows them no owners. A save is a file created
// through the mount that is renamed over another (sed -i, git), or that takes the name of one just
// renamed to a backup beside it (vim). Any other file keeps its own owner wherever it is moved.
// Only the latest files and backups are remembered. Thread-safe.
class SaveDetector {
 public:
  struct Backup {
    RelPath original;
    RelPath path;
    FileId id;
  };

  // `creator` is the thread that asked.
  void created(const FileId& id, pid_t creator);
  // True from created() until has_inherited().
  bool is_new(const FileId& id);
  void has_inherited(const FileId& id);

  // A program that sees to a new file's extended attributes, as `rsync -X` does, must get just
  // those that it set, even none. It shows that by changing them, or by reading them as the
  // creator.
  void changed_xattrs(const FileId& id);
  void read_xattrs(const FileId& id, pid_t reader);
  bool has_own_xattrs(const FileId& id);

  void renamed(const RelPath& from, const RelPath& to, const FileId& id);
  std::optional<Backup> take_backup(const RelPath& original);

 private:
  struct NewFile {
    pid_t creator = 0;
    bool has_own_xattrs = false;
  };

  Mutex mutex_;
  std::unordered_map<FileId, NewFile> new_ GUARDED_BY(mutex_);
  std::deque<FileId> created_ GUARDED_BY(mutex_);  // the oldest first
  std::deque<Backup> backups_ GUARDED_BY(mutex_);  // the latest first
};

}  // namespace hermitfs
