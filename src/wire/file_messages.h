#pragma once

// The file service. The agent reports in the order that it looked, in events and replies alike, so
// the host keeps its caches right by applying each message as it arrives.

#include <optional>
#include <string>
#include <vector>

#include "base/codec.h"
#include "base/digest.h"
#include "tree/events.h"
#include "tree/tree.h"
#include "wire/protocol.h"

namespace hermitfs {

// A folder's fingerprint is the sum of its entries'. Access times and block counts, which change
// unannounced, are left out.
inline uint64_t fingerprint(Entry entry) {
  entry.attr.atime_ns = 0;
  entry.attr.blocks = 0;
  return Digest::of(encode(entry)).low;
}

// True for a folder, unless it is so large that it is listed only when it is asked for.
inline bool is_worth_listing_ahead(const Attr& attr) {
  return attr.is_folder() && attr.problem == 0 && attr.size < (256 << 10);
}

namespace msg {

// What a name leads to now.
struct Change {
  RelPath path;
  std::optional<Attr> attr;
  bool written = false;  // the content may differ, whatever the stamp says
  bool renamed = false;  // nothing below it is watched any more
  HERMITFS_FIELDS(path, attr, written, renamed)
};

// What others did in the watched folders.
struct Changes {
  static constexpr Method kMethod = kFileMethods + 1;

  std::vector<Change> changes;
  bool lost = false;     // nothing is watched any more
  bool barrier = false;  // what is not watched may have changed too
  std::optional<Space> space;
  std::vector<FileId> unwatched;  // hard-linked files; see Listing::links_watched
  HERMITFS_FIELDS(changes, lost, barrier, space, unwatched)
};

// For programs that watch the mount: what others did, in order. It follows the Changes for them.
struct Events {
  static constexpr Method kMethod = kFileMethods + 17;

  std::vector<PathEvent> events;
  HERMITFS_FIELDS(events)
};

// Watches the entries of folders, without listing them. The reply is false if some cannot be.
struct Watch : Request<kFileMethods + 16, Delivery::kUnrepeated, bool> {
  std::vector<RelPath> folders;
  HERMITFS_FIELDS(folders)
};

// Asks the host to name, in Unwatch, the folders that it has not needed for this long.
struct WatchReview {
  static constexpr Method kMethod = kFileMethods + 18;

  uint32_t idle_seconds = 0;
  HERMITFS_FIELDS(idle_seconds)
};

// Gives back the watches at and below each folder. Changes reports that, as if it had been renamed.
struct Unwatch : Request<kFileMethods + 19, Delivery::kUnrepeated> {
  std::vector<RelPath> folders;
  HERMITFS_FIELDS(folders)
};

// Someone else has moved a folder, and the watches at and below it have followed. Changes comes
// next, with both names.
struct FolderMoved {
  static constexpr Method kMethod = kFileMethods + 14;

  RelPath from;
  RelPath to;
  HERMITFS_FIELDS(from, to)
};

// One page of a folder, ahead of the reply to List. A folder's pages are consecutive.
struct Listing {
  static constexpr Method kMethod = kFileMethods + 2;

  RelPath folder;
  std::vector<Entry> entries;
  bool more = false;
  // The rest counts on the last page.
  bool unchanged = false;  // it has the fingerprint that the host gave, so no entries are sent
  bool watched = false;
  Attr attr;
  // So is each of its files that has several names, until it is named in Changes::unwatched.
  bool links_watched = false;
  HERMITFS_FIELDS(folder, entries, more, unchanged, watched, attr, links_watched)
};

// Lists the first folder. Then, while a budget lasts, it lists the others, and all below those that
// the host has no fingerprint for.
struct List : Request<kFileMethods + 3, Delivery::kRepeatable> {
  struct Wanted {
    RelPath folder;
    std::optional<uint64_t> fingerprint;
    HERMITFS_FIELDS(folder, fingerprint)
  };
  std::vector<Wanted> folders;
  HERMITFS_FIELDS(folders)
};

// What shows that a file is whole, which has not been put on the disk since it was last written.
struct Unflushed {
  std::string boot_id;
  uint64_t size = 0;
  // The offset of the last byte written that is not zero. A size can reach the disk before the data
  // does, which then reads as zeros: after a truncate, or an append within a block.
  std::optional<uint64_t> last_nonzero;
  HERMITFS_FIELDS(boot_id, size, last_nonzero)
};

struct Stat : Request<kFileMethods + 4, Delivery::kRepeatable, Attr> {
  RelPath path;
  std::optional<Unflushed> unflushed;  // if set, a file that is not whole has `problem` ENODATA
  HERMITFS_FIELDS(path, unflushed)
};

// An open file, numbered by the host. An agent that does not hold it yet opens it from the rest.
struct Handle {
  uint64_t number = 0;
  int access = 0;
  std::optional<RelPath> path;  // absent once it has no known name
  std::optional<FileId> id;     // absent until its creation has been answered
  bool held = false;            // see OpenOptions::held
  bool redirected = false;      // see Effects::diverted; `path` and `id` are then that file's
  HERMITFS_FIELDS(number, access, path, id, held, redirected)
};

struct StatHandle : Request<kFileMethods + 5, Delivery::kRepeatable, Attr> {
  Handle handle;
  HERMITFS_FIELDS(handle)
};

// Of the open file, or else of the path.
struct GetXattrs : Request<kFileMethods + 15, Delivery::kRepeatable, Xattrs> {
  std::optional<Handle> handle;
  RelPath path;
  HERMITFS_FIELDS(handle, path)
};

// Up to kPieceSize bytes of a file.
struct Block {
  Attr attr;
  std::string data;
  uint32_t zeros = 0;       // follow the data, so that a hole is neither sent nor kept
  bool consistent = false;  // the stamp did not move during the read
  bool settled = false;     // see Stamp::is_settled()
  uint64_t index = 0;
  HERMITFS_FIELDS(attr, data, zeros, consistent, settled, index)

  size_t size() const { return data.size() + zeros; }
};

struct Read : Request<kFileMethods + 6, Delivery::kRepeatable, Block> {
  Handle handle;
  uint64_t index = 0;  // in blocks
  HERMITFS_FIELDS(handle, index)
};

// See File::seek().
struct Seek : Request<kFileMethods + 13, Delivery::kRepeatable, uint64_t> {
  Handle handle;
  uint64_t offset = 0;
  int whence = 0;
  HERMITFS_FIELDS(handle, offset, whence)
};

// Blocks of files that are not open. Any may be left out.
struct Prefetch : Request<kFileMethods + 7, Delivery::kRepeatable, std::vector<Block>> {
  struct Wanted {
    RelPath path;
    uint64_t index = 0;
    HERMITFS_FIELDS(path, index)
  };
  std::vector<Wanted> blocks;
  HERMITFS_FIELDS(blocks)
};

// What the host's own request did. None of it is reported again in Changes.
struct Effects {
  struct FileChange {
    std::optional<Stamp> before;  // absent if more than the request may have happened to the file
    Attr after;
    HERMITFS_FIELDS(before, after)
  };
  std::vector<FileChange> files;  // that of the request's handle comes first
  std::vector<Change> changes;
  std::optional<Listing> made;  // of a new folder
  std::optional<Space> space;
  // The file that the handle leads to in place of the host's (see Open::by_name). What happens to
  // it is reported in Changes.
  std::optional<Attr> redirected;
  HERMITFS_FIELDS(files, changes, made, space, redirected)
};

// Opens for writing, perhaps creating or truncating.
struct Open : Request<kFileMethods + 8, Delivery::kOnce, Effects> {
  Handle handle;
  int flags = 0;
  uint32_t mode = 0;
  // If the handle's file has lost its name, opens or creates the one that has it now. For a writer
  // that does not depend on the old content.
  bool by_name = false;
  HERMITFS_FIELDS(handle, flags, mode, by_name)
};

// One change to an open file.
struct FileOp : Request<kFileMethods + 9, Delivery::kOnce, Effects> {
  enum class Kind { kWrite, kAppend, kChange, kAllocate };

  Handle handle;
  Kind kind = Kind::kWrite;
  uint64_t offset = 0;
  std::string data;
  AttrChange change;
  int allocate_mode = 0;
  uint64_t length = 0;
  HERMITFS_FIELDS(handle, kind, offset, data, change, allocate_mode, length)
};

// One change by path.
struct PathOp : Request<kFileMethods + 10, Delivery::kOnce, Effects> {
  enum class Kind { kMake, kSymlink, kLink, kUnlink, kRmdir, kRename, kChange, kInherit };

  Kind kind = Kind::kMake;
  RelPath path;
  std::optional<RelPath> from;  // of a link or a rename, or the predecessor to inherit from
  uint32_t mode = 0;  // or a rename's flags, or 1 to inherit the attributes in `user.` too
  std::string target;
  AttrChange change;
  // Of a rename's source. The rename fails if a restart has cost the file some of these bytes.
  std::optional<Unflushed> unflushed;
  HERMITFS_FIELDS(kind, path, from, mode, target, change, unflushed)
};

// fsync of the file, or else of the folder.
struct Fsync : Request<kFileMethods + 11, Delivery::kRepeatable> {
  std::optional<Handle> handle;
  RelPath folder;
  HERMITFS_FIELDS(handle, folder)
};

struct Release : Request<kFileMethods + 12, Delivery::kRepeatable> {
  static constexpr bool kIsBatched = true;
  uint64_t number = 0;
  HERMITFS_FIELDS(number)
};

}  // namespace msg
}  // namespace hermitfs
