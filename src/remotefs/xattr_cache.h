#pragma once

#include <unordered_map>

#include "base/maps.h"
#include "remotefs/file_client.h"
#include "tree/xattrs.h"
#include "wire/file_messages.h"

namespace hermitfs {

// Extended attributes by their digest, which comes with every file's Attr. So nothing here goes out
// of date, and files that have the same ones share one request. Not thread-safe.
class XattrCache {
 public:
  explicit XattrCache(FileClient& client) : client_(client) {}

  // Null if they must be fetched.
  const Xattrs* find(uint64_t digest) const {
    static const Xattrs kNone;
    return digest == 0 ? &kNone : find_ptr(by_digest_, digest);
  }

  // Releases `lock`, the FileClient's, while it waits.
  Result<Xattrs> fetch(Lock& lock, msg::GetXattrs request) {
    Xattrs xattrs = TRY(client_.call(lock, std::move(request)));
    TRY(check_xattrs(xattrs));
    if (weight_ > kMaxWeight) {
      by_digest_.clear();
      weight_ = 0;
    }
    for (const Xattr& xattr : xattrs)
      weight_ += kXattrWeight + xattr.name.size() + xattr.value.size();
    by_digest_.emplace(digest_of_xattrs(xattrs), xattrs);
    return xattrs;
  }

 private:
  // In bytes of memory.
  static constexpr size_t kMaxWeight = 4 << 20;
  static constexpr size_t kXattrWeight = 150;

  FileClient& client_;
  std::unordered_map<uint64_t, Xattrs> by_digest_;
  size_t weight_ = 0;
};

}  // namespace hermitfs
