#pragma once

#include <memory>
#include <optional>
#include <thread>

#include "daemon/command_runner.h"
#include "daemon/control_server.h"
#include "daemon/mount_mode.h"
#include "daemon/mount_request.h"
#include "daemon/mount_state_folder.h"
#include "daemon/mountpoint.h"
#include "daemon/shutdown_status.h"
#include "daemon/signals.h"
#include "exec/commands.h"
#include "exec/forwards.h"
#include "sandbox/sandbox.h"
#include "wire/login_gate.h"

namespace hermitfs {

// One mount's life. It owns the process: set_up_process() and start() make every process-wide
// setting, such as limits, the umask, the current folder and the log.
class Daemon {
 public:
  // Call it first of all: before forking, and before any descriptor is opened.
  static void set_up_process();

  // The request's settings must be resolved, and so must its mountpoint.
  Daemon(MountRequest request, const SignalQueue& signals);
  ~Daemon();

  // Returns once the mount is usable. After a failure or a signal, nothing new is mounted.
  Status start(ProgressSink& user);
  // Waits for the unmount or a signal, does the last work, and returns the exit status. Another
  // signal cuts that work short.
  Result<int> serve();
  // True if serve() was ended by a signal. The mount must then outlive the process, as a dead one,
  // and so this object must not be destroyed.
  bool still_mounted() const { return fuse_thread_.joinable(); }

  std::string log_path() const { return state_folder_->log_path(); }

 private:
  const Settings& settings() const { return sandbox_->settings(); }

  Status connect(ProgressSink& user);
  Status mount(MountpointState state);
  Status open_control_socket();
  // The JSON of `status --json`, all of it printable. It never waits for the sandbox.
  std::string status_report() const;

  void await_unmount_or_signal();
  std::optional<WallTime> save_before_expiry();
  Result<int> do_last_work();

  const MountRequest request_;
  const SignalQueue& signals_;

  // Each of these uses those above it.
  std::optional<MountStateFolder> state_folder_;
  std::unique_ptr<Sandbox> sandbox_;
  std::atomic<bool> machine_gone_ = false;
  std::optional<LoginGate> login_gate_;
  std::unique_ptr<Link> link_;
  std::unique_ptr<Commands> commands_;
  std::unique_ptr<Forwards> forwards_;
  std::unique_ptr<git::Bridge> git_;
  std::unique_ptr<MountMode> mode_;
  Mount* mount_ = nullptr;  // mode_ owns it
  std::optional<CommandRunner> runner_;
  ShutdownStatus shutdown_;
  ControlServer control_;

  // The FUSE thread sets these three, in this order, once the kernel has released the mount.
  Status fuse_status_;
  std::atomic<bool> unmounted_ = false;
  EventFd unmount_event_;
  std::thread fuse_thread_;
};

}  // namespace hermitfs
