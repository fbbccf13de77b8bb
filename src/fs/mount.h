#pragma once

#include <memory>
#include <string>
#include <vector>

#include "fs/filesystem.h"
#include "fs/request_readers.h"
#include "tree/write_listener.h"

struct fuse_session;

namespace hermitfs {

class EventRelay;

// What libfuse's callbacks work on.
struct CallbackData {
  Filesystem* filesystem = nullptr;
  EventRelay* events = nullptr;
  RequestReaders readers{};
};

struct MountOptions {
  std::string mountpoint;
  // Shown as the device in /proc/mounts; the type is fuse.hermitfs.
  std::string source;
  // The tree's root on its own machine. Absolute symlinks below it are shown relative.
  std::string root_path;
  // Whether the Tree reports changes to observer(). If not, it is on this machine, and the kernel
  // checks at every read.
  bool observed = false;
  // For libfuse, one option each, after the defaults: nosuid, nodev, noexec, default_permissions.
  std::vector<std::string> fuse_options;
  // Hears of the changes that are made through the mount. It may be null.
  WriteListener* listener = nullptr;
};

// A Tree shown through FUSE. It applies the symlink rule; every other rule is the Tree's. It never
// detaches by itself: if it is destroyed while mounted, the mountpoint answers ENOTCONN.
class Mount final : private KernelNotifier {
 public:
  // Calls on the mountpoint wait from now until serve() runs.
  static Result<std::unique_ptr<Mount>> create(Tree& tree, const MountOptions& options);
  ~Mount() override;

  // Returns once the kernel has let go of the mount.
  Status serve();
  TreeObserver& observer() { return filesystem_.invalidator(); }
  // For a Tree that is not `observed`, and yet has Attr::watched.
  LocalChanges& local_changes() { return filesystem_.local_changes(); }

  // Before a command: hands the Tree what was written through shared memory maps.
  void write_back() { filesystem_.invalidator().write_back(); }
  // After a command: returns once the kernel holds nothing older than what observer() has heard.
  void catch_up() { filesystem_.catch_up(); }

  // Before an unmount: see EventRelay::pause().
  void pause_events();
  // Why programs that watch the mount miss changes; empty if they do not.
  std::string watch_problem() const;

 private:
  Mount(Tree& tree, const MountOptions& options);
  void stop_threads();

  int invalidate_inode(NodeId node, bool pages) override;
  int invalidate_entry(const NodeTable::Name& entry) override;
  int expire_entry(const NodeTable::Name& entry) override;

  const std::unique_ptr<Tree> listened_;
  Filesystem filesystem_;
  const std::unique_ptr<EventRelay> events_;
  CallbackData callback_data_{&filesystem_, events_.get()};
  fuse_session* session_ = nullptr;
};

}  // namespace hermitfs
