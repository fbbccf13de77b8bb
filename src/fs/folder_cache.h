#pragma once

#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/clock.h"
#include "fs/node_table.h"

namespace hermitfs {

struct FolderItem {
  std::string name;
  uint64_t inode = 0;
  uint32_t type = 0;
};

// Which listings and misses (names that are not there) the kernel may be keeping, so that each can
// be taken back. Thread-safe.
//
// The kernel fills its copy of a listing from whichever open handle reads it, and a handle may have
// to go on from the middle when that copy is dropped. So only one handle at a time holds the right
// to use the copy, and its items are kept here too: an offset then means the same entry to both.
class FolderCache {
 public:
  using Name = NodeTable::Name;
  using Items = std::shared_ptr<const std::vector<FolderItem>>;

  // For listings and misses alike.
  static constexpr std::chrono::seconds kLife = 60s;
  static constexpr size_t kMaxNewMisses = 1 << 15;  // in two minutes

  explicit FolderCache(TimeSource now = Clock::now) : now_(std::move(now)) {}

  // False if another handle holds the folder. Sets `kept` if the kernel's copy is still good.
  bool hold(NodeId folder, Items& kept);
  void release(NodeId folder);
  // Around the holder's listing of the folder. What changed in between is not kept.
  void begin_listing(NodeId folder);
  void keep_listing(NodeId folder, Items items);
  bool is_kept(NodeId folder) const;
  // The kernel drops a folder's attributes when it has us list it, and a later walk would ask for
  // each of them. If that costs more than a new listing of `parent`, which brings them all, the
  // next hold() has it listed anew.
  void count_listed_subfolder(NodeId parent);
  // True if it is held. The kernel must then be told; otherwise the next open does that.
  bool drop_listing(NodeId folder);

  // False if there are too many.
  bool add_miss(const Name& name);
  bool take_miss(const Name& name);
  std::vector<Name> take_misses(NodeId folder);

 private:
  struct Listing {
    Items items;
    Clock::time_point listed;
    size_t listed_subfolders = 0;  // since then
    bool held = false;
    bool changed = false;  // since begin_listing()
  };

  const TimeSource now_;
  mutable Mutex mutex_;
  std::unordered_map<NodeId, Listing> listings_ GUARDED_BY(mutex_);
  // The older misses are forgotten all at once, when the kernel has let the last of them expire.
  std::set<Name> misses_ GUARDED_BY(mutex_);
  std::set<Name> older_misses_ GUARDED_BY(mutex_);
  Clock::time_point misses_since_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs
