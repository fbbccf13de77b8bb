#pragma once

#include <optional>
#include <string>

#include "base/blocks.h"
#include "sync/node.h"
#include "sync/sqlite_file.h"
#include "tree/pinned_tree.h"

namespace hermitfs::sync {

// Opens a file for reading, without blocking on a FIFO. kRaced if it is not a regular file.
Result<UniqueFd> open_regular(const PinnedTree& tree, const RelPath& path,
                              uint64_t* size = nullptr);

// A regular file's content as sync sees it: its bytes, or for a SQLite database the bytes that it
// would have with its write-ahead log checkpointed. All hashing, chunking and sending reads this.
class Content {
 public:
  Content() = default;
  // Just the file's bytes.
  explicit Content(UniqueFd file) : file_(std::move(file)) {}
  static Result<Content> open(PinnedTree& tree, const RelPath& path);

  int fd() const { return file_.get(); }
  bool is_database() const { return is_database_; }
  // Null unless a log has commits that the file may lack.
  const WriteAheadLog* log() const { return log_ ? &*log_ : nullptr; }

  // These three are as read_at(), for_each_block() and next_data().
  Result<std::string> read(uint64_t offset, uint64_t length) const;
  Status for_each(uint64_t offset, uint64_t length, const BlockSink& take,
                  const HoleSink& take_hole) const;
  ByteRange next_data(uint64_t offset, uint64_t end) const;

  // `between_blocks` may stop it with an error.
  Status add_to(Hasher& hasher, uint64_t offset, uint64_t length,
                const std::function<Status()>& between_blocks = nullptr) const;

 private:
  UniqueFd file_;
  bool is_database_ = false;
  std::optional<WriteAheadLog> log_;
};

// The disk space that a file's content takes: less than its size if it has holes.
inline uint64_t stored_size(const Attr& attr) { return std::min(attr.size, attr.blocks * 512); }

// What hashing a regular file found.
struct HashResult {
  uint64_t size = 0;
  int64_t mtime_ns = 0;
  Digest digest;
  bool is_database = false;
  // The database_stamp(), if a write-ahead log holds part of the content.
  std::optional<Digest> log_stamp;
  bool had_writer = false;           // checked only for a file that has changed lately
  std::optional<std::string> bytes;  // of a file of up to kBatchBytes that is no database
  bool extends = false;              // it is large, and begins with the content of `earlier`
};

// kInUse for a database that was in a transaction, or changed, while it was read.
Result<HashResult> hash_file(PinnedTree& tree, const RelPath& path, const Attr& attr,
                             const Node& earlier);

}  // namespace hermitfs::sync
