#pragma once

#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "daemon/mount_request.h"
#include "fs/mount.h"
#include "sandbox/sandbox.h"
#include "wire/control_messages.h"
#include "wire/link.h"

namespace hermitfs {

class GitGuard;
class RemoteTree;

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
  // Its changes become a step of the history, which keeps its `words` and never its environment.
  virtual Result<int> run_command(const std::vector<std::string>& words, const RunCommand& run,
                                  ProgressSink& caller) = 0;
  // For a command that nobody waits for: the first barrier alone. Returns the connection on which
  // to start it.
  virtual Result<uint64_t> before_job(ProgressSink& caller) = 0;
  // Such a command has ended, and the changes that are in no step yet become its step. `status` is
  // absent if it is unknown. It never waits, so the link's thread may call it.
  virtual void job_ended(std::vector<std::string> words, std::optional<int> status) = 0;
  virtual Result<ctl::SyncResult> sync(const ctl::Sync& request, ProgressSink& caller) = 0;
  virtual Result<ctl::SyncResult> undo(const ctl::Undo& request, ProgressSink& caller) = 0;
  virtual Result<ctl::SyncResult> pull(const ctl::Pull& request, ProgressSink& caller) = 0;
  virtual Result<ctl::SyncResult> push(const ctl::Push& request, ProgressSink& caller) = 0;
  // Closes the steps of what has changed so far. It tells `caller` if that takes more than a
  // moment.
  virtual void close_steps(ProgressSink& caller) = 0;
  // Fills in this mode's keys of `status --json`. It never waits for the sandbox.
  virtual void add_status(nlohmann::json& report) const = 0;

  // The last work before the daemon exits. False if the exit status must be 1.
  virtual Result<bool> finish(ProgressSink& user) = 0;
};

// Call these before the link is opened, and close the link before destroying the mode. `request`
// and `sandbox` must outlive it.
std::unique_ptr<MountMode> create_remote_mode(Link& link, const MountRequest& request,
                                              const Sandbox& sandbox);
Result<std::unique_ptr<MountMode>> create_mirror_mode(Link& link, const MountRequest& request,
                                                      const Sandbox& sandbox);

// For both modes, about the files that the mount keeps in the sandbox. The first names a few that
// lack a write, and is true if there is any. The second fills in their keys of `status --json`.
bool report_lost_writes(RemoteTree& tree, ProgressSink& user);
void add_file_status(RemoteTree& tree, const GitGuard* git_guard, nlohmann::json& report);

}  // namespace hermitfs
