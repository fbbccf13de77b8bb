#pragma once

#include <deque>
#include <map>
#include <utility>

#include "base/mutex.h"
#include "tree/attr.h"

namespace hermitfs::overlay {

// Where an entry of a mirror mount is stored. For kStaging, see overlay/staging.h.
enum class Side : uint8_t { kHost, kSandbox, kStaging };

struct StoredId {
  Side side = Side::kHost;
  FileId id;
};

// The ids that the mount shows. No two sides share one, whatever ids the agent claims, and a file
// keeps its own when a rename copies it to another side. Thread-safe.
class Identities {
 public:
  // Past this many moved files, the oldest get the ids of their copies.
  static constexpr size_t kMaxAliases = 1 << 14;

  FileId shown(const StoredId& stored);
  StoredId stored(const FileId& shown) const;
  // `copy` takes over the id that `original` has been shown with.
  void moved(const StoredId& original, const StoredId& copy);

 private:
  void add_alias(const FileId& tagged, const FileId& shown) REQUIRES(mutex_);
  void drop_alias(const FileId& tagged) REQUIRES(mutex_);
  bool is_lent(const FileId& tagged) const REQUIRES(mutex_);

  mutable Mutex mutex_;
  // A tagged id is a stored one with its side in the top bits of its device.
  std::map<FileId, FileId> shown_ GUARDED_BY(mutex_);   // by tagged id
  std::map<FileId, FileId> tagged_ GUARDED_BY(mutex_);  // by shown id
  std::deque<FileId> by_age_ GUARDED_BY(mutex_);        // tagged ids, the oldest first
  uint64_t last_number_ GUARDED_BY(mutex_) = 0;
};

}  // namespace hermitfs::overlay
