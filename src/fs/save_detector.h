#pragma once

#include <deque>
#include <optional>
#include <unordered_set>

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

  void created(const FileId& id);
  // True from created() until has_inherited().
  bool is_new(const FileId& id);
  void has_inherited(const FileId& id);

  void renamed(const RelPath& from, const RelPath& to, const FileId& id);
  std::optional<Backup> take_backup(const RelPath& original);

 private:
  Mutex mutex_;
  std::unordered_set<FileId> new_ GUARDED_BY(mutex_);
  std::deque<FileId> created_ GUARDED_BY(mutex_);  // the oldest first
  std::deque<Backup> backups_ GUARDED_BY(mutex_);  // the latest first
};

}  // namespace hermitfs
