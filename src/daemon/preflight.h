#pragma once

#include "daemon/mount_request.h"

namespace hermitfs {

// Refuses, before anything is made, copied or paid for, a mount that this machine cannot serve or
// whose folders overlap. The mountpoint and the settings must be resolved.
Status check_mount_request(const MountRequest& request);

// Whether this user can make FUSE mounts.
Status check_fuse();

// True if `path` is `folder` or lies below it. Both are absolute and resolved.
bool folder_contains(const std::string& folder, const std::string& path);

}  // namespace hermitfs
