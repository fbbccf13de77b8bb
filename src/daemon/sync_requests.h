#pragma once

// What `sync`, `pull` and `undo` say over the control socket, and the daemon's answers.

#include <string>
#include <string_view>

#include "daemon/mirror.h"
#include "daemon/progress_sink.h"
#include "fs/mount.h"

namespace hermitfs {

class ControlServer;
class RemoteTree;

namespace ctl {

struct Synced {
  bool settled = true;
  std::string output;  // for stdout
  HERMITFS_FIELDS(settled, output)
};

struct Sync {
  static constexpr std::string_view kName = "sync";
  using Reply = Synced;
  bool accept_deletes = false;
  HERMITFS_FIELDS(accept_deletes)
};

struct Undo {
  static constexpr std::string_view kName = "undo";
  using Reply = Synced;
};

struct Pull {
  static constexpr std::string_view kName = "pull";
  using Reply = Synced;
  std::string destination;  // resolved, and outside every mount
  bool dry_run = false;
  bool accept_deletes = false;
  HERMITFS_FIELDS(destination, dry_run, accept_deletes)
};

}  // namespace ctl

// What it refers to must outlive the server's handlers.
struct SyncContext {
  Link& link;
  Mount& mount;
  Mirror* mirror;  // null in remote mode
  std::string state_folder;
  std::string sandbox_id;
  RemoteTree* remote_tree;  // null in mirror mode
};

void serve_sync_requests(ControlServer& server, const SyncContext& context);

SyncProgress show_sync_progress(ProgressSink& progress_sink);

}  // namespace hermitfs
