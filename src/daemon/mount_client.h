#pragma once

#include <memory>
#include <string>

#include "base/mount_table.h"
#include "daemon/control.h"

namespace hermitfs {

// A mount, as the command line reaches it.
struct MountClient {
  MountEntry mount;
  RelPath folder;  // the one that was asked for, in the workspace

  // ENOTCONN if the mount's daemon is gone.
  Result<std::unique_ptr<ControlConnection>> connect() const;

  template <class Request>
  Result<typename Request::Reply> call(const Request& request, ProgressSink& progress_sink) const {
    const std::unique_ptr<ControlConnection> connection = TRY(connect());
    TRY(connection->send(request));
    return connection->await_reply<typename Request::Reply>(progress_sink);
  }
};

// The mount that `folder` lies in. It never waits for the sandbox.
Result<MountClient> find_mount(const std::string& folder);

}  // namespace hermitfs
