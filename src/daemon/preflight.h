#pragma once

#include "daemon/mount_request.h"

namespace hermitfs {

// Refuses, before anything is made, copied or paid for, a mount whose folders overlap. The
// mountpoint and the settings must be resolved.
Status check_overlaps(const MountRequest& request);

// Whether this user can make FUSE mounts.
Status check_fuse();

}  // namespace hermitfs
