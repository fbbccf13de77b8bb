#pragma once

#include <sys/stat.h>

#include <chrono>
#include <compare>
#include <cstdint>
#include <ctime>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/fields.h"

namespace hermitfs {

// Ten times what Linux takes, by default, to write a change to the disk unasked. Until then a crash
// can undo the change, or leave a file with its new stamp and old content, and a write through a
// memory map need not move the stamp.
inline constexpr std::chrono::nanoseconds kWritebackTime = std::chrono::minutes(5);

// Which file this is. Inode numbers are reused, and the birth time tells the uses apart.
struct FileId {
  uint64_t device = 0;  // 0 for the root's own device, whose number may change at a restart
  uint64_t inode = 0;
  int64_t birth_ns = 0;  // 0 where the filesystem keeps none
  HERMITFS_FIELDS(device, inode, birth_ns)
  auto operator<=>(const FileId&) const = default;
};

// Moves when a file's content does, unless the change came within one tick of the last.
struct Stamp {
  uint64_t size = 0;
  int64_t mtime_ns = 0;
  int64_t ctime_ns = 0;
  HERMITFS_FIELDS(size, mtime_ns, ctime_ns)
  bool operator==(const Stamp&) const = default;

  // True if any change after `now_ns`, on the file's own machine, is sure to move this stamp.
  bool is_settled(int64_t now_ns) const;
};

struct Attr {
  FileId id;
  uint32_t mode = 0;  // type and permissions
  uint32_t links = 0;
  uint64_t size = 0;
  uint64_t blocks = 0;
  int64_t atime_ns = 0;
  int64_t mtime_ns = 0;
  int64_t ctime_ns = 0;
  bool owned = false;  // by the process that looked, or that process is root
  std::string target;  // of a symlink; a Tree that withholds it leaves it empty
  // In a listing, the errno of an entry that could not be stat-ed, such as a dead mount. It is
  // there, but only its inode number and type are known.
  int problem = 0;
  // Of its `user.` extended attributes; 0 for none. See PinnedTree::with_xattr_digests().
  uint64_t xattr_digest = 0;
  HERMITFS_FIELDS(id, mode, links, size, blocks, atime_ns, mtime_ns, ctime_ns, owned, target,
                  problem, xattr_digest)

  // The Tree tells its observer when any of this changes, so the kernel may keep it.
  bool watched = false;

  bool is_file() const { return S_ISREG(mode); }
  bool is_folder() const { return S_ISDIR(mode); }
  bool is_symlink() const { return S_ISLNK(mode); }
  // A write under another of its names may then raise no event in this name's folder.
  bool is_hard_linked() const { return !is_folder() && links > 1; }
  Stamp stamp() const { return {size, mtime_ns, ctime_ns}; }
  // Whether an earlier look found this very thing. An overlay gives a folder a new birth time when
  // it copies it up, so for folders that does not count.
  bool is_same(const FileId& seen, uint32_t seen_mode) const {
    return (seen_mode & S_IFMT) == (mode & S_IFMT) && seen.device == id.device &&
           seen.inode == id.inode && (is_folder() || seen.birth_ns == id.birth_ns);
  }
};

struct Entry {
  std::string name;
  Attr attr;
  HERMITFS_FIELDS(name, attr)
};

// An extended attribute.
struct Xattr {
  std::string name;
  std::string value;
  int problem = 0;  // the errno, if the value cannot be read
  HERMITFS_FIELDS(name, value, problem)
  bool operator==(const Xattr&) const = default;
};
using Xattrs = std::vector<Xattr>;  // sorted by name

struct XattrChange {
  std::string name;
  std::optional<std::string> value;  // absent to remove it
  int flags = 0;                     // as for setxattr(2)
  HERMITFS_FIELDS(name, value, flags)
  bool operator==(const XattrChange&) const = default;
};

// What to set; the rest stays.
struct AttrChange {
  static constexpr int64_t kNow = INT64_MIN;  // by the clock of the file's own machine

  std::optional<uint32_t> mode;
  std::optional<uint64_t> size;
  std::optional<int64_t> atime_ns;
  std::optional<int64_t> mtime_ns;
  std::optional<XattrChange> xattr;
  HERMITFS_FIELDS(mode, size, atime_ns, mtime_ns, xattr)
};

// As statfs reports it.
struct Space {
  uint64_t block_size = 0;
  uint64_t blocks = 0;
  uint64_t free_blocks = 0;
  uint64_t available_blocks = 0;
  uint64_t files = 0;
  uint64_t free_files = 0;
  HERMITFS_FIELDS(block_size, blocks, free_blocks, available_blocks, files, free_files)
};

// Times outside the years 1678 to 2262 are clamped.
int64_t to_ns(int64_t seconds, int64_t nanoseconds);
timespec to_timespec(int64_t ns);

}  // namespace hermitfs

template <>
struct std::hash<hermitfs::FileId> {
  // With noexcept, unordered containers do not store each element's hash.
  size_t operator()(const hermitfs::FileId& id) const noexcept;
};
