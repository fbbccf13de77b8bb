#include "daemon/mount_client.h"

#include <fmt/format.h>

#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "daemon/control_socket.h"
#include "history/history.h"
#include "sandbox/locks.h"
#include "sandbox/registry.h"
#include "sandbox/undelivered.h"

namespace hermitfs {

Result<std::unique_ptr<ControlConnection>> MountClient::connect() const {
  // Only for errors: the first printable() loads a locale, which would slow down every `exec`.
  const auto where = [this] { return printable(mount.mountpoint); };
  if (mount.owner != ::geteuid())
    return Error{EACCES, where() + " is another user's mount; run this command as that user"};
  Result<UniqueFd> socket = ControlSocket::connect(mount.device);
  if (!socket) {
    if (daemon_has_died(mount.mountpoint)) {
      const Status delivered = check_delivered_at(mount.mountpoint);
      return Error{ENOTCONN, fmt::format("the daemon of {} is gone; {}", where(),
                                         delivered ? "run the same `hermitfs mount` again to take "
                                                     "the mount over, or `hermitfs unmount`"
                                                   : delivered.error().message)};
    }
    // The check above waited for a daemon that was still starting, which listens by now.
    socket = ControlSocket::connect(mount.device);
  }
  if (!socket)
    return Error{socket.code(), "the daemon of " + where() + " has no socket in " +
                                    printable(TRY(state_home_path())) +
                                    "; set XDG_STATE_HOME as it was for `hermitfs mount`"};
  return std::make_unique<ControlConnection>(std::move(*socket));
}

Result<std::vector<HistoryLocation>> find_histories(const std::string& path) {
  std::vector<HistoryLocation> found;
  if (!path_exists(TRY(state_home_path()) + "/sandboxes")) return found;
  size_t longest = 0;
  for (const SandboxRecord& record : TRY(TRY(Registry::open()).all())) {
    const std::string folder = TRY(record.history_path());
    const auto history = history::History::open(folder);
    const auto settings = history ? (*history)->settings() : history.error();
    if (!settings) continue;
    for (const std::string& top : {settings->workspace, settings->mountpoint}) {
      if (top.empty() || !folder_contains(top, path) || top.size() < longest) continue;
      if (std::exchange(longest, top.size()) < top.size()) found.clear();
      RelPath inside = TRY(RelPath::parse(path.substr(std::min(path.size(), top.size() + 1))));
      std::vector<std::string> mountpoints;
      if (top == settings->workspace) mountpoints = TRY(mountpoints_of(record));
      found.push_back({record.source, folder, std::move(mountpoints), std::move(inside)});
    }
  }
  return found;
}

Result<MountClient> find_mount(const std::string& folder) {
  const MountTable table = TRY(MountTable::read());
  Location location = TRY(table.locate(folder));
  if (location.mount) return MountClient{std::move(*location.mount), std::move(location.inside)};

  std::vector<MountClient> clients;
  std::vector<std::string> names;
  for (const HistoryLocation& history : TRY(find_histories(location.path))) {
    for (const std::string& mountpoint : history.mountpoints) {
      const MountEntry* mount = table.at(mountpoint);
      if (mount == nullptr || !mount->is_hermitfs()) continue;
      clients.push_back({*mount, history.folder});
      names.push_back(printable(mountpoint));
    }
  }
  if (clients.size() == 1) return std::move(clients.front());
  if (clients.empty())
    return Error{ENOENT, printable(location.path) +
                             " is not inside a hermitfs mount, nor in the workspace of one"};
  return Error{ENOTUNIQ,
               fmt::format("{} is in the workspace of several mounts; name one of them: {}",
                           printable(location.path), fmt::join(names, ", "))};
}

}  // namespace hermitfs
