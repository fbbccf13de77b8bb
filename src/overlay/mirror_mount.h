#pragma once

#include <functional>
#include <memory>
#include <string>

#include "fs/mount.h"
#include "policy/git_guard.h"
#include "remotefs/remote_tree.h"
#include "sync/engine.h"
#include "tree/pinned_tree.h"

namespace hermitfs {

// Sends the host's changes to the sandbox, waits for them, and runs `work` while sync stands still.
using WhileSyncWaits = std::function<Status(const std::function<Status()>& work)>;

struct MirrorMountOptions {
  std::shared_ptr<PinnedTree> workspace;
  std::string state_folder;  // these two belong to this sandbox alone
  std::string cache_folder;
  std::string mountpoint;
  bool trust_git = false;
  bool executable = false;
  WhileSyncWaits while_sync_waits;
};

// A mirror mount: the tree that commands see. Paths that cross are the host's, and the others are
// the sandbox's. Make it after the first sync, and close the Link before destroying it.
class MirrorMount {
 public:
  // The caller must have `engine` to itself during this call, and may run no pass once the result
  // is destroyed.
  static Result<std::unique_ptr<MirrorMount>> create(Link& link, sync::Engine& engine,
                                                     const MirrorMountOptions& options);
  virtual ~MirrorMount() = default;

  // Fills in the options that describe the tree. The Mount lives as long as this object.
  virtual Result<Mount*> mount(MountOptions options) = 0;
  // Before a command, a sync or the last sync: gives the sandbox what is meant for it alone.
  virtual Status before_barrier() = 0;
  // After a command: returns once the mount shows all that has been heard of.
  virtual void catch_up() = 0;
  // Likewise after a sync, an undo or a pull. Their changes to the sandbox's held files are not
  // reported unasked, so this may take a round trip.
  virtual Status after_sync() = 0;

  virtual RemoteTree& sandbox() = 0;
  // Null with --trust-git.
  virtual const GitGuard* git_guard() const = 0;
};

}  // namespace hermitfs
