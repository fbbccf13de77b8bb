#pragma once

#include "daemon/mount_request.h"

namespace hermitfs {

// What `mount --restore` does before a machine is paid for, and before the request's settings are
// resolved. It finds the history, and lets its workspace stand in for a missing --workspace. If
// that sandbox is mounted, it waits until its latest changes are recorded.
Status prepare_restore(MountRequest& request);

}  // namespace hermitfs
