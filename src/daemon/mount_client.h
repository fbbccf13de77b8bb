#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/mount_table.h"
#include "wire/control_connection.h"

namespace hermitfs {

// A mount, as the command line reaches it.
struct MountClient {
  MountEntry mount;
  RelPath folder;  // find_mount()'s argument, relative to the workspace's root

  // ENOTCONN if the mount's daemon is gone.
  Result<std::unique_ptr<ControlConnection>> connect() const;

  template <class Request>
  Result<typename Request::Reply> call(const Request& request, ProgressSink& sink) const {
    const std::unique_ptr<ControlConnection> connection = TRY(connect());
    TRY(connection->send(request));
    return connection->await_reply<typename Request::Reply>(sink);
  }
};

// A sandbox whose history names a folder of the host as its workspace, or as its last mountpoint.
struct HistoryLocation {
  std::string source;
  std::string history_folder;
  std::vector<std::string> mountpoints;
  RelPath folder;  // find_histories()'s argument, relative to that folder
};

// For a resolved path outside every mount. Of nested workspaces, only the innermost counts.
Result<std::vector<HistoryLocation>> find_histories(const std::string& path);

// The mount that `folder` lies in, or the one mount in whose workspace it lies. It never waits for
// the sandbox.
Result<MountClient> find_mount(const std::string& folder);

}  // namespace hermitfs
