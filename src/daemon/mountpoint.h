#pragma once

#include <string>

#include "backends/backend.h"

namespace hermitfs {

// The absolute path, with its links resolved. It does not wait even if something is mounted there.
Result<std::string> resolve_mountpoint(const std::string& path);

enum class MountpointState {
  kEmpty,
  kHoldsFiles,
  kDead,  // this user's hermitfs mount, whose daemon is gone
};
// Refuses a resolved path that cannot be mounted on.
Result<MountpointState> inspect_mountpoint(const std::string& mountpoint);
// Waits for a daemon that got a signal and is doing its last work, after which its mount is dead.
Status await_signalled_daemon(const std::string& mountpoint, const Notify& notify);

// As `fusermount3 -u`. A lazy one succeeds even while the mount is in use.
enum class Detach { kIfUnused, kLazily };
Status detach_mountpoint(const std::string& mountpoint, Detach how);

}  // namespace hermitfs
