#pragma once

#include <unistd.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/rel_path.h"
#include "base/result.h"
#include "tree/attr.h"

namespace hermitfs {

class EventSource;

// An open regular file. It goes on working after a rename or an unlink. Changes may be pipelined:
// each is seen by later calls at once, but is stored, or has failed, only when flush() returns.
class File {
 public:
  virtual ~File() = default;

  virtual Result<Attr> stat() = 0;
  // Shorter than `size` only at the end of the file.
  virtual Result<std::string> read(uint64_t offset, size_t size) = 0;
  virtual Status write(uint64_t offset, std::string_view data) = 0;
  virtual Status append(std::string_view data) = 0;
  virtual Result<Attr> change(const AttrChange& change) = 0;
  // The extended attributes in `user.`; change() sets and removes them.
  virtual Result<Xattrs> xattrs() = 0;
  // As fallocate(2).
  virtual Status allocate(int mode, uint64_t offset, uint64_t length) = 0;
  // As lseek(2) with SEEK_DATA or SEEK_HOLE. Where holes cannot be told, all is data.
  virtual Result<uint64_t> seek(uint64_t offset, int whence) {
    const uint64_t size = TRY(stat()).size;
    if (offset >= size) return os_error("seek", ENXIO);
    return whence == SEEK_HOLE ? size : offset;
  }
  virtual Status flush() = 0;
  // As flush(), and on the disk too.
  virtual Status sync() = 0;
  // For a file on this machine's disk; otherwise -1.
  virtual int descriptor() const { return -1; }
  // True if what this handle reads must not be shared with others through the page cache.
  virtual bool is_snapshot() const { return false; }
};

struct OpenOptions {
  int flags = 0;  // an access mode, with any of O_CREAT, O_EXCL, O_TRUNC and (as a hint) O_APPEND
  uint32_t mode = 0;  // of a new file
  // ESTALE, and no truncation, if the path leads to another file than this.
  std::optional<FileId> expected;
  // Without `expected`: while this handle lives, the file can be opened again after it has lost its
  // name. With `expected`: opens a file that is held in that way.
  bool held = false;
  HERMITFS_FIELDS(flags, mode, expected, held)
};

// Whether an open() failed because its path no longer leads to the expected file.
inline bool is_gone(int code) {
  return code == ESTALE || code == ENOENT || code == ENOTDIR || code == ELOOP || code == EISDIR;
}

// The files below one root. No call follows a symlink, in the middle of a path or at its end.
// Every call may come from any thread.
class Tree {
 public:
  virtual ~Tree() = default;

  virtual Result<Attr> stat(const RelPath& path) = 0;
  // Sorted by name. An entry that cannot be stat-ed comes with its Attr::problem.
  virtual Result<std::vector<Entry>> list(const RelPath& folder) = 0;
  // Regular files only; it never blocks on a FIFO.
  virtual Result<std::unique_ptr<File>> open(const RelPath& path, const OpenOptions& options) = 0;
  // A folder, a FIFO or a socket, by the type in `mode`.
  virtual Status make(const RelPath& path, uint32_t mode) = 0;
  virtual Status symlink(const RelPath& path, const std::string& target) = 0;
  virtual Status link(const RelPath& existing, const RelPath& path) = 0;
  virtual Status unlink(const RelPath& path) = 0;
  virtual Status rmdir(const RelPath& path) = 0;
  // `flags` as for renameat2(2).
  virtual Status rename(const RelPath& from, const RelPath& to, unsigned flags) = 0;
  virtual Status change(const RelPath& path, const AttrChange& change) = 0;
  // As File::xattrs().
  virtual Result<Xattrs> xattrs(const RelPath& path) = 0;
  // Gives `heir`, a new file of ours, the owner and extended attributes of `predecessor`, as far as
  // that is allowed (see inherit_ownership()). It takes effect before any later call.
  virtual void inherit(const RelPath& heir, const RelPath& predecessor, bool user_xattrs) = 0;
  virtual Status sync_folder(const RelPath& folder) = 0;
  virtual Result<Space> space() = 0;
  // Someone else has renamed a folder, and the caller means to go on using it under its new name.
  // A Tree that keeps records by path brings them along, or refuses.
  virtual Status follow_rename(const RelPath& /*from*/, const RelPath& /*to*/) { return {}; }
  // Whether the observer will hear of every change to the folder's entries from now on. The kernel
  // may then keep its listing, and the names that it lacks. It never waits.
  virtual bool watches_entries(const RelPath& /*folder*/) { return false; }
  // For programs that watch a mount of this Tree; null if it reports nothing. It lives as long as
  // the Tree.
  virtual EventSource* events() { return nullptr; }
};

// Hears of changes that were not made through the Tree. The calls must not block, nor call back.
class TreeObserver {
 public:
  virtual ~TreeObserver() = default;

  // The name now leads to something else, or to nothing.
  virtual void name_changed(const RelPath& path) = 0;
  // A folder has gained or lost this name, or it leads to something else; see
  // Tree::watches_entries(). Unlike the others, this is also called for the Tree's `own` changes.
  virtual void entry_changed(const RelPath& /*path*/, bool /*own*/) {}
  virtual void attributes_changed(const RelPath& path) = 0;
  // Under any of its names, or none.
  virtual void file_changed(const FileId& id, bool content) = 0;
  // Whatever was `watched` at or below `folder` is so no longer.
  virtual void watch_lost(const RelPath& folder) = 0;
};

}  // namespace hermitfs
