#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <thread>

#include "base/clock.h"
#include "base/text.h"
#include "commands.h"
#include "console.h"
#include "daemon/mount_client.h"
#include "daemon/mountpoint.h"
#include "sandbox/undelivered.h"
#include "wire/control_messages.h"

namespace hermitfs {
namespace {

constexpr int kDaemonTimeoutMs = 10'000;
constexpr int kBusyTries = 5;
constexpr const char* kDaemonWasGone = "unmounted. Its daemon was gone, so there was no last sync";

bool becomes_readable(int fd) { return fd >= 0 && poll_fd(fd, POLLIN, kDaemonTimeoutMs); }

// Readable once the process at the other end has exited. Empty on a kernel before 5.3.
UniqueFd open_peer_pidfd(const ControlConnection& connection) {
  const Result<ucred> peer = connection.peer_credentials();
  return UniqueFd(peer ? static_cast<int>(::syscall(SYS_pidfd_open, peer->pid, 0)) : -1);
}

class UnmountCommand final : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.required_operand("MOUNTPOINT", mountpoint_, "Where the sandbox is mounted");
    arguments.flag("-z,--lazy", lazy_,
                   "Detach it even if it is in use, and do not wait for the last sync");
  }

  Result<int> run() override {
    const Location location = TRY(TRY(MountTable::read()).locate(mountpoint_));
    if (!location.mount)
      return Error{EINVAL, printable(location.path) + " is not a hermitfs mount"};
    if (location.path != location.mount->mountpoint)
      return Error{EINVAL, printable(location.path) + " is not the mountpoint, which is " +
                               printable(location.mount->mountpoint)};
    // The current folder may be in the mount, and this process should not be what keeps it busy.
    TRY(check_call(::chdir("/"), "/"));
    if (lazy_) return TRY(detach_mountpoint(location.path, Detach::kLazily)), 0;

    const auto daemon = MountClient{*location.mount}.connect();
    if (daemon) return unmount_and_wait(location.path, **daemon);
    const Status delivered =
        daemon.code() == ENOTCONN ? check_delivered_at(location.path) : Status();
    TRY(detach_mountpoint(location.path, Detach::kIfUnused));
    console_.notice(daemon.code() == ENOTCONN
                        ? kDaemonWasGone
                        : "unmounted. Its daemon is out of reach, and finishes by itself");
    TRY(delivered);
    return 0;
  }

 private:
  Result<int> unmount_and_wait(const std::string& mountpoint, ControlConnection& daemon) {
    const UniqueFd process = open_peer_pidfd(daemon);
    // Sent before the unmount, so that a daemon that exits quickly cannot miss it. One that was
    // killed just now may have accepted the connection, and will say nothing.
    (void)daemon.send(ctl::AwaitShutdown{});
    // The daemon uses the mount itself, to raise inotify events, until it has read that request.
    Status detached = detach_mountpoint(mountpoint, Detach::kIfUnused);
    for (int tries = 1; detached.code() == EBUSY && tries < kBusyTries; ++tries) {
      std::this_thread::sleep_for(tries * 50ms);
      detached = detach_mountpoint(mountpoint, Detach::kIfUnused);
    }
    TRY(detached);
    if (!becomes_readable(daemon.fd()))
      return Error{EBUSY, printable(mountpoint) +
                              " is detached here, but its daemon goes on: the mount is still in "
                              "use through a bind mount or another mount namespace"};
    if (char first = 0; ::recv(daemon.fd(), &first, 1, MSG_PEEK) <= 0) {
      console_.notice(kDaemonWasGone);
      return 0;
    }
    Result<int> status = daemon.await_reply<ctl::AwaitShutdown::Reply>(console_);
    console_.clear_bar();
    // So that whatever comes next, such as `recreate`, finds the sandbox free.
    becomes_readable(process.get());
    return status;
  }

  std::string mountpoint_;
  bool lazy_ = false;
  Console console_;
};

}  // namespace

std::unique_ptr<Command> make_unmount_command() { return std::make_unique<UnmountCommand>(); }

}  // namespace hermitfs
