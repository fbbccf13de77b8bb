#pragma once

#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "fs/mount.h"
#include "wire/control_messages.h"
#include "wire/link.h"

namespace hermitfs {

// What a mode needs to know of the mount's request and of its sandbox.
struct ModeOptions {
  std::string mountpoint;
  std::string workspace;  // on the host; remote mode may have none
  std::string sandbox_id;
  std::string state_folder;  // these two are the sandbox's own, and last from mount to mount
  std::string cache_folder;
  bool read_only = false;
  bool trust_git = false;
  bool executable = false;
  uint64_t undo_quota = 0;  // in bytes
};

// All that differs between remote and mirror mode. The Daemon calls warm_up(), start() and mount()
// in this order; then the requests, from any thread; and finish() last. Waits end early in an
// InterruptScope.
class MountMode {
 public:
  // Starts a command on this connection of the link, and returns its exit status when it ends.
  using RunCommand = std::function<Result<int>(uint64_t connection)>;

  virtual ~MountMode() = default;

  // Optional work while the link connects. What fails here fails again in start().
  virtual void warm_up() {}
  // Makes the tree to be mounted, once the link is open and the sandbox prepared.
  virtual Status start(ProgressSink& user) = 0;
  // Mounts that tree. The mode owns the Mount, and fills in the options that describe the tree.
  virtual Result<Mount*> mount(MountOptions options) = 0;

  // Calls `run` between two barriers: the command sees every earlier write to the mount, and the
  // mount then shows every change of the command's. The barriers add no round trip.
  virtual Result<int> run_command(const RunCommand& run, ProgressSink& caller) = 0;
  virtual Result<ctl::SyncResult> sync(const ctl::Sync& request, ProgressSink& caller) = 0;
  virtual Result<ctl::SyncResult> undo(ProgressSink& caller) = 0;
  virtual Result<ctl::SyncResult> pull(const ctl::Pull& request, ProgressSink& caller) = 0;
  // Fills in this mode's keys of `status --json`. It never waits for the sandbox.
  virtual void add_status(nlohmann::json& report) const = 0;

  // The last work before the daemon exits. False if the exit status must be 1.
  virtual Result<bool> finish(ProgressSink& user) = 0;
};

// What the Daemon must know of a mode before it has made the link.
struct ModeDescriptor {
  bool accept_new_root = false;  // for LinkOptions
  bool single_malloc_arena = false;
  // Call it before the link is opened, and close the link before destroying the mode.
  Result<std::unique_ptr<MountMode>> (*create)(Link& link, ModeOptions options) = nullptr;
};

extern const ModeDescriptor kRemoteMode;
extern const ModeDescriptor kMirrorMode;

}  // namespace hermitfs
