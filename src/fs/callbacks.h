#pragma once

#include <fuse_lowlevel.h>

namespace hermitfs {

// libfuse's view of a Filesystem, which must be the session's user data.
fuse_lowlevel_ops filesystem_callbacks();

}  // namespace hermitfs
