#pragma once

#include <set>

#include "remotefs/cache_updater.h"
#include "remotefs/listing_walk.h"

namespace hermitfs {

// Answers questions about names from the inode table. It first asks the agent for what is missing
// or expired, and with it for what a walk of the tree would want next. The calls release `lock`,
// the FileClient's, while they wait.
class Lister {
 public:
  Lister(FileClient& client, InodeTable& inodes, CacheUpdater& updater)
      : client_(client), inodes_(inodes), updater_(updater) {}

  Result<Attr> look_up(Lock& lock, const RelPath& path);
  // Valid until the lock is released.
  Result<const InodeTable::Folder*> folder(Lock& lock, const RelPath& path);
  // As folder(), for a program that reads it all. A run of these has more folders listed ahead.
  Result<const InodeTable::Folder*> read_folder(Lock& lock, const RelPath& path);
  // Lists those of `folders` that are not fresh, and nothing ahead. One that is gone is no error.
  Status list_alone(Lock& lock, const std::vector<RelPath>& folders);
  // Lists as many of `folders`, and of those below them, as one request brings.
  Status list_with_subfolders(Lock& lock, const std::vector<RelPath>& folders);
  // Asks for the folder without waiting, unless that is under way.
  void refresh(const RelPath& path);

 private:
  Status relist(Lock& lock, const RelPath& path);
  Status await_list(Lock& lock, msg::List request);
  Status send_list(msg::List planned, const std::function<void(Status)>& done);
  Result<Attr> stat_alone(Lock& lock, const RelPath& path);
  msg::List plan_request(const RelPath& first) const;
  // Returns about how many listed entries the walk passed before it found a folder to add.
  size_t add_unlisted(ListingWalk walk, msg::List& request) const;
  void add_due(const RelPath& first, msg::List& request) const;
  msg::List::Wanted with_fingerprint(const RelPath& path, const InodeTable::Folder& folder) const;

  FileClient& client_;
  InodeTable& inodes_;
  CacheUpdater& updater_;
  std::multiset<RelPath> in_flight_;
  RelPath lone_stats_in_;  // the folder of the latest ones
  size_t lone_stats_ = 0;
  // The walk that read_folder() has seen: where it is, and which way it goes.
  RelPath last_read_;
  ListingWalk::Direction direction_ = ListingWalk::Direction::kForward;
  size_t entries_read_ = 0;  // since the last look ahead
  size_t listed_ahead_ = 0;  // the entries that were listed ahead of the walk then
};

}  // namespace hermitfs
