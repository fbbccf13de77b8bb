#pragma once

// SQLite databases as files. A database's state is spread over NAME and its side files: NAME-wal,
// NAME-shm and NAME-journal. Sync copies the committed state as one file, and never a side file.
// Nothing here runs SQLite, since the files may be hostile.

#include <map>
#include <optional>
#include <string>

#include "base/digest.h"
#include "sync/side.h"
#include "tree/pinned_tree.h"

namespace hermitfs::sync {

// A database consists of whole pages, so its size alone rules out most files.
inline bool has_database_size(uint64_t size) { return size > 0 && size % 512 == 0; }
bool starts_like_database(int fd);
inline Error in_transaction() { return {kInUse, "a transaction is writing to it"}; }

// The database that `path` belongs to, if it is a side file by its name.
std::optional<RelPath> database_of(const RelPath& path);
// Checks the content too: "travel-journal" is an ordinary file, unless "travel" is a database.
bool is_side_file(PinnedTree& tree, const RelPath& path);
// Whether a write-ahead log or a journal holds part of the state of `database`.
bool has_live_side_file(PinnedTree& tree, const RelPath& database);
// Whether the file `fd` may hold changes that are not committed: a transaction is writing, or one
// was cut off and has yet to be rolled back.
bool is_in_transaction(PinnedTree& tree, const RelPath& database, int fd);
// Changes whenever the database or a side file is written.
Digest database_stamp(PinnedTree& tree, const RelPath& database);

// The committed transactions of a write-ahead log, as pages to lay over the database's file.
class WriteAheadLog {
 public:
  // Nothing if there is no log, or no commit in it.
  static Result<std::optional<WriteAheadLog>> read(PinnedTree& tree, const RelPath& database);

  uint64_t database_size() const { return database_size_; }
  int64_t mtime_ns() const { return mtime_ns_; }
  // `block` is what the database's file has at `offset`, padded to the length that is wanted.
  Status overlay(uint64_t offset, std::string& block) const;
  // Writes the pages into the database's file, as SQLite's checkpoint does.
  Status checkpoint(int database_fd) const;

 private:
  UniqueFd file_;
  uint64_t page_size_ = 0;
  uint64_t database_size_ = 0;
  int64_t mtime_ns_ = 0;
  std::map<uint64_t, uint64_t> pages_;  // offset in the database -> offset in the log
};

// Leaves all of a database's state in its own file, so that the file can be replaced, moved or
// kept for undo by itself. It is what SQLite does when the last connection closes, and so has work
// to do only after a program was killed. kInUse if a connection is open, or a journal is live.
Status close_database(PinnedTree& tree, const RelPath& database);
// For a database that is about to appear at a free path. A side file that outlived an earlier one
// would be played into it, and so gets a conflict copy's name. kInUse if one is still in use.
Status move_orphaned_side_files(PinnedTree& tree, const RelPath& database);

}  // namespace hermitfs::sync
