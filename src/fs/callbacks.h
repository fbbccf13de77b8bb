#pragma once

#include <fuse_lowlevel.h>

#include "fs/filesystem.h"
#include "fs/mount.h"

namespace hermitfs {

// libfuse's view of a Filesystem. The session's user data must be a CallbackData.
fuse_lowlevel_ops filesystem_callbacks();

inline fuse_entry_param entry_of(const Filesystem::NodeInfo& info) {
  return {info.node, 0, info.status, info.attribute_seconds, info.name_seconds};
}

}  // namespace hermitfs
