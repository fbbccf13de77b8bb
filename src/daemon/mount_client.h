#pragma once

#include <memory>
#include <string>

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

// The mount that `folder` lies in. It never waits for the sandbox.
Result<MountClient> find_mount(const std::string& folder);

}  // namespace hermitfs
