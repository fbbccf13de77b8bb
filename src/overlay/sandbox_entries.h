#pragma once

#include <set>
#include <vector>

#include "overlay/sandbox_names.h"
#include "remotefs/remote_tree.h"

namespace hermitfs::overlay {

// The sandbox's entries in folders that cross, without waiting for the link or waking it. They come
// from the RemoteTree's cache while that is up to date, and otherwise from sync's names.
// Thread-safe.
class SandboxEntries {
 public:
  SandboxEntries(Link& link, RemoteTree& remote, const SandboxNames& names)
      : link_(link), remote_(remote), names_(names) {}

  // May include entries that cross. One that was never looked at has only its type.
  std::vector<Entry> list(const RelPath& folder);
  // False if stat() is sure to give ENOENT. It never waits.
  bool may_have(const RelPath& path);
  // It waits only for the attributes of a name that is there. While the link is not up, those are
  // the last known.
  Result<Attr> stat(const RelPath& path);
  // Brings the folders that have names into the cache, if the link is up. It waits for them.
  void load();

 private:
  bool was_watched_to_the_end(const RelPath& folder, const LinkStatus& link);

  Link& link_;
  RemoteTree& remote_;
  const SandboxNames& names_;

  Mutex mutex_;
  std::set<RelPath> loaded_ GUARDED_BY(mutex_);
  uint64_t loaded_on_ GUARDED_BY(mutex_) = 0;  // a value of LinkStatus::connections
};

}  // namespace hermitfs::overlay
