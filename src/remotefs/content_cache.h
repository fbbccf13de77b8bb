#pragma once

#include <functional>
#include <list>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>

#include "tree/attr.h"

namespace hermitfs {

// File content in memory, in pieces of kPieceSize; the least recently used go first. Where a piece
// is shorter than the file, the rest of it is zeros. It takes no lock.
class ContentCache {
 public:
  struct Piece {
    std::string data;
    bool fetched_ahead = false;  // and not read yet
  };

  // Which version of a file the pieces are of.
  struct Version {
    Stamp stamp;
    bool settled = false;  // see Stamp::is_settled()
  };

  // Files for which `pinned` is true are never evicted.
  ContentCache(size_t capacity, std::function<bool(const FileId&)> pinned)
      : capacity_(capacity), pinned_(std::move(pinned)) {}

  // Null if no piece of the file is here.
  Version* version(const FileId& id);
  bool has(const FileId& id, uint64_t index) const;
  bool has_all(const FileId& id, uint64_t size) const;
  // Valid until the next change.
  Piece* use(const FileId& id, uint64_t index);

  // Pieces of another version must have been dropped.
  void put(const FileId& id, const Version& version, uint64_t index, Piece piece);
  // Follows a write of our own to a file that was `size` bytes long, and of `version`.
  void write(const FileId& id, const Version& version, uint64_t size, uint64_t offset,
             std::string_view data);
  void truncate(const FileId& id, uint64_t size);
  void drop(const FileId& id) { truncate(id, 0); }

 private:
  struct Slot {
    FileId id;
    uint64_t index = 0;
    Piece piece;
    size_t weight() const { return 300 + piece.data.capacity(); }
  };
  struct Content {
    Version version;
    std::map<uint64_t, std::list<Slot>::iterator> slots;
  };

  void erase(std::list<Slot>::iterator slot);
  void evict();

  const size_t capacity_;
  const std::function<bool(const FileId&)> pinned_;
  std::list<Slot> slots_;  // the most recently used first
  std::unordered_map<FileId, Content> files_;
  size_t weight_ = 0;
};

}  // namespace hermitfs
