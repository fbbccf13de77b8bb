#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/digest.h"
#include "base/result.h"
#include "tree/attr.h"

namespace hermitfs::sync {

// Files' digests by inode, size, mtime and ctime, kept from one process to the next. Only a stamp
// that has settled may be put in.
class DigestCache {
 public:
  // Empty if the file is missing, damaged or in another format. For `boot`, see boot_of().
  static DigestCache load(const std::string& path, const std::string& boot);
  // The object must not be used afterwards.
  Status save(const std::string& path, const std::string& boot);

  void add(const FileId& id, const Stamp& stamp, const Digest& digest);
  // Works only on a cache from load().
  std::optional<Digest> find(const FileId& id, const Stamp& stamp) const;

 private:
  struct Slot {
    Digest key;
    Digest content;
  };
  std::vector<Slot> slots_;               // sorted by key on the disk
  int64_t trusted_until_ns_ = INT64_MAX;  // for files that last changed before this
};

}  // namespace hermitfs::sync
