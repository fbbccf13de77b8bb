#pragma once

#include <cstdint>
#include <optional>

#include "tree/attr.h"

namespace hermitfs {

// What a file has beside its content and mode, without the attributes that grant privileges.
struct Ownership {
  uint32_t user = 0;
  uint32_t group = 0;
  Xattrs attributes;  // of a regular file
  HERMITFS_FIELDS(user, group, attributes)
};

// The two halves of inherit_ownership(), for a file that is replaced only later.
std::optional<Ownership> read_ownership(int fd);
void apply_ownership(const Ownership& ownership, int fd);

// Gives the file `to_fd`, which is about to replace `from_fd`, that file's owner, group and
// extended attributes, as far as this process may. Either descriptor may be O_PATH.
//
// New content never inherits privileges: file capabilities are left out, and the kernel clears the
// set-user-ID and set-group-ID bits when the owner or group changes. So set the mode before this
// call. The permission bits stay as they are.
//
// Without `user_xattrs`, the attributes in `user.` are left out.
void inherit_ownership(int from_fd, int to_fd, bool user_xattrs = true);

}  // namespace hermitfs
