#pragma once

#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>

#include "base/mutex.h"
#include "tree/attr.h"

namespace hermitfs {

// File content in memory, in blocks of kPieceSize; the least recently used go first. Where a block
// is shorter than the file, the rest of it is zeros. Thread-safe.
class BlockCache {
 public:
  static constexpr size_t kCapacity = 24 << 20;

  // Which version of a file the blocks are of.
  struct Version {
    Stamp stamp;
    bool settled = false;  // see Stamp::is_settled()
  };

  explicit BlockCache(size_t capacity = kCapacity) : capacity_(capacity) {}

  // Nothing if no block of the file is here.
  std::optional<Version> version(const FileId& id) const;
  bool has(const FileId& id, uint64_t index) const;
  bool has_all(const FileId& id, uint64_t size) const;
  // Appends `size` bytes from `offset`, within one block, to `out`. False on a miss.
  bool read(const FileId& id, uint64_t offset, size_t size, std::string& out);

  // Blocks of another version must have been dropped.
  void put(const FileId& id, const Version& version, uint64_t index, std::string block);
  // Follows a write of our own to a file that was `size` bytes long, and of `version`.
  void write(const FileId& id, const Version& version, uint64_t size, uint64_t offset,
             std::string_view data);
  // A change of our own has moved the file's stamp, and the blocks hold that change already.
  void restamp(const FileId& id, const Stamp& before, const Stamp& after);
  void truncate(const FileId& id, uint64_t size);
  void drop(const FileId& id) { truncate(id, 0); }

  // A pinned file of one block is never evicted.
  void set_pinned(const FileId& id, bool pinned);
  // Marks a block as asked for, so that nobody asks for it again.
  void set_in_flight(const FileId& id, uint64_t index, bool in_flight);
  bool is_in_flight(const FileId& id, uint64_t index) const;
  bool is_missing(const FileId& id, uint64_t index) const {
    return !is_in_flight(id, index) && !has(id, index);
  }

 private:
  struct Slot {
    FileId id;
    uint64_t index = 0;
    std::string block;
    size_t weight() const { return 300 + block.capacity(); }
  };
  struct Content {
    Version version;
    std::map<uint64_t, std::list<Slot>::iterator> slots;
  };

  // These two move the block to the front of `slots_`. The first gives null on a miss.
  std::string* use(const FileId& id, uint64_t index) REQUIRES(mutex_);
  std::string* insert(const FileId& id, const Version& version, uint64_t index, std::string block)
      REQUIRES(mutex_);
  void erase(std::list<Slot>::iterator slot) REQUIRES(mutex_);
  void evict() REQUIRES(mutex_);

  const size_t capacity_;
  mutable Mutex mutex_;
  std::list<Slot> slots_ GUARDED_BY(mutex_);  // the most recently used first
  std::unordered_map<FileId, Content> files_ GUARDED_BY(mutex_);
  std::set<FileId> pinned_ GUARDED_BY(mutex_);
  std::set<std::pair<FileId, uint64_t>> in_flight_ GUARDED_BY(mutex_);
  size_t weight_ GUARDED_BY(mutex_) = 0;
};

}  // namespace hermitfs
