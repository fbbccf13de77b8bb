#pragma once

// The kernel does not tell a FUSE filesystem of inotify watches on it, but /proc lists them.

#include <sys/types.h>

#include <cstdint>
#include <string_view>
#include <unordered_map>

#include "fs/node_table.h"

namespace hermitfs {

// The events (IN_CREATE, ...) that programs want of each node.
using WatchMasks = std::unordered_map<NodeId, uint32_t>;

// The watches on the FUSE filesystem `device`, of all processes that this one may inspect.
WatchMasks scan_watches(dev_t device);

// Adds those in one inotify descriptor's /proc/PID/fdinfo.
void parse_watches(std::string_view fdinfo, dev_t device, WatchMasks& masks);

}  // namespace hermitfs
