#include "daemon/mount_client.h"

#include "base/text.h"
#include "base/xdg.h"
#include "daemon/control_socket.h"
#include "sandbox/locks.h"

namespace hermitfs {

Result<std::unique_ptr<ControlConnection>> MountClient::connect() const {
  // Only for errors: the first printable() loads a locale, which would slow down every `exec`.
  const auto where = [this] { return printable(mount.mountpoint); };
  if (mount.owner != ::geteuid())
    return Error{EACCES, where() + " is another user's mount; run this command as that user"};
  Result<UniqueFd> socket = ControlSocket::connect(mount.device);
  if (!socket) {
    if (daemon_has_died(mount.mountpoint))
      return Error{ENOTCONN, "the daemon of " + where() +
                                 " is gone; run the same `hermitfs mount` " +
                                 "again to take the mount over, or `hermitfs unmount`"};
    // The check above waited for a daemon that was still starting, which listens by now.
    socket = ControlSocket::connect(mount.device);
  }
  if (!socket)
    return Error{socket.code(), "the daemon of " + where() + " has no socket in " +
                                    printable(TRY(state_home_path())) +
                                    "; set XDG_STATE_HOME as it was for `hermitfs mount`"};
  return std::make_unique<ControlConnection>(std::move(*socket));
}

Result<MountClient> find_mount(const std::string& folder) {
  Location location = TRY(TRY(MountTable::read()).locate(folder));
  if (!location.mount)
    return Error{ENOENT, printable(location.path) + " is not inside a hermitfs mount"};
  return MountClient{std::move(*location.mount), std::move(location.inside)};
}

}  // namespace hermitfs
