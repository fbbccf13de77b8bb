#pragma once

// Extended attributes. Only the `user.` namespace is ever read or changed here: the others hold
// privileges and access rules, which mean nothing on another machine, or too much.

#include <cstdint>
#include <string>
#include <string_view>

#include "base/result.h"
#include "tree/attr.h"

namespace hermitfs {

// The most that one file's values may hold together. Those beyond it have the problem E2BIG.
inline constexpr size_t kMaxXattrBytes = 1 << 20;

bool is_user_xattr(std::string_view name);

// These two take any descriptor, also one with O_PATH.
Result<Xattrs> read_xattrs(int fd);
Status change_xattr(int fd, const XattrChange& change);

// For Attr::xattr_digest.
uint64_t digest_of_xattrs(const Xattrs& xattrs);
// The digest for `name` in the folder `fd`, or for `fd` itself if `name` is empty. It takes one
// system call for an entry that has none.
uint64_t probe_xattrs(int fd, const std::string& name);

// EIO unless read_xattrs() could have returned them.
Status check_xattrs(const Xattrs& xattrs);

}  // namespace hermitfs
