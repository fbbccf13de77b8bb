#pragma once

#include <memory>
#include <optional>
#include <thread>

#include "daemon/control_server.h"
#include "daemon/control_socket.h"
#include "daemon/mirror.h"
#include "daemon/mount_home.h"
#include "daemon/mount_request.h"
#include "daemon/mountpoint.h"
#include "daemon/shutdown_status.h"
#include "daemon/signals.h"
#include "exec/commands.h"
#include "fs/mount.h"
#include "policy/git_guard.h"
#include "remotefs/remote_tree.h"
#include "sandbox/sandbox.h"

namespace hermitfs {

// One mount's life. It owns the process: it sets the umask, the current folder and the log.
class Daemon {
 public:
  // The request's settings must be resolved, and so must its mountpoint.
  Daemon(MountRequest request, const SignalQueue& signals);
  ~Daemon();

  // Returns once the mount is usable. After a failure or a signal, nothing new is mounted.
  Status start(ProgressSink& progress_sink);
  // Waits for the unmount or a signal, does the last work, and returns the exit status. Another
  // signal cuts that work short.
  Result<int> serve();
  // True if serve() was ended by a signal. The mount must then outlive the process, as a dead one,
  // and so this object must not be destroyed.
  bool still_mounted() const { return serving_.joinable(); }

  std::string log_path() const { return home_->log_path(); }

 private:
  const Settings& settings() const { return sandbox_->settings(); }

  Status connect(ProgressSink& progress_sink);
  Status open_mirror(ProgressSink& progress_sink);
  Status open_remote_tree();
  Status check_not_own_sandbox(const std::string& root_path);
  MountOptions mount_options() const;
  Status attach(MountpointState state);
  Status open_control_socket();
  std::string describe() const;

  void await_end();
  std::optional<WallTime> save_before_expiry();
  void report_at_end(const std::string& text);
  Result<int> do_last_work();
  Status save_expiring_work();

  const MountRequest request_;
  const SignalQueue& signals_;

  // Each of these uses those above it.
  std::optional<MountHome> home_;
  std::unique_ptr<Sandbox> sandbox_;
  std::unique_ptr<Link> link_;
  std::unique_ptr<Commands> commands_;
  std::shared_ptr<PinnedTree> workspace_;  // these three in mirror mode
  std::unique_ptr<Mirror> mirror_;
  std::unique_ptr<Tree> mirror_view_;
  std::unique_ptr<RemoteTree> remote_tree_;  // these two in remote mode; the guard may be lifted
  std::unique_ptr<GitGuard> git_guard_;
  std::unique_ptr<Mount> mount_;
  ShutdownStatus ending_;
  ControlServer control_;
  ControlSocket socket_;

  EventFd served_;  // the kernel has let go
  std::atomic<bool> kernel_let_go_ = false;
  Status serving_status_;  // the serving thread's, until it is joined
  std::thread serving_;
};

}  // namespace hermitfs
