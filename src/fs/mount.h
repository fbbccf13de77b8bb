#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/result.h"
#include "tree/tree.h"

namespace hermitfs {

struct MountOptions {
  std::string mountpoint;
  // Shown as the device in /proc/mounts; the type is fuse.hermitfs.
  std::string source;
  // The tree's root on its own machine. Absolute symlinks below it are shown relative.
  std::string root_path;
  // Whether the Tree reports changes to observer(). If not, the kernel checks at every read.
  bool observed = false;
  // For libfuse, one option each, after the defaults: nosuid, nodev, noexec, default_permissions.
  std::vector<std::string> fuse_options;
};

// A Tree shown through FUSE. It applies the symlink rule; every other rule is the Tree's. It never
// detaches by itself: if it is destroyed while mounted, the mountpoint answers ENOTCONN.
class Mount {
 public:
  // Calls on the mountpoint wait from now until serve() runs.
  static Result<std::unique_ptr<Mount>> create(Tree& tree, MountOptions options);
  virtual ~Mount() = default;

  // Returns once the kernel has let go of the mount.
  virtual Status serve() = 0;
  virtual TreeObserver& observer() = 0;

  // Before a command: hands the Tree what was written through shared memory maps.
  virtual void write_back() = 0;
  // After a command: returns once the kernel holds nothing older than what observer() has heard.
  virtual void catch_up() = 0;
};

}  // namespace hermitfs
