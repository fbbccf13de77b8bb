#pragma once

#include <nlohmann/json_fwd.hpp>

#include "daemon/control_server.h"
#include "daemon/mount_mode.h"
#include "git/bridge.h"

namespace hermitfs {

namespace ctl {

struct PullCommits {
  static constexpr std::string_view kName = "pull-commits";
  using Reply = SyncResult;
  std::vector<RelPath> accepted;
  bool dry_run = false;
  bool accept_deletes = false;
  HERMITFS_FIELDS(accepted, dry_run, accept_deletes)
};

}  // namespace ctl

// Once the sandbox has its files.
Status start_git(git::Bridge& bridge, const Sandbox& sandbox, const std::string& mountpoint,
                 mode_t users_umask, ProgressSink& user);

// Serves `pull --commits` and git-remote-hermitfs.
void handle_git_requests(ControlServer& control, git::Bridge& bridge, const Sandbox& sandbox,
                         MountMode& mode, Mount& mount);

// The key "git" of `status --json`.
nlohmann::json describe_git(const git::Bridge& bridge);

}  // namespace hermitfs
