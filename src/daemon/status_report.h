#pragma once

#include <string>

#include "daemon/mirror.h"
#include "daemon/mount_request.h"
#include "policy/git_guard.h"
#include "remotefs/remote_tree.h"
#include "sandbox/sandbox.h"

namespace hermitfs {

struct StatusSources {
  const MountRequest& request;
  const Sandbox& sandbox;
  const Link& link;
  const Mirror* mirror;       // null in remote mode
  RemoteTree* remote_tree;    // null in mirror mode
  const GitGuard* git_guard;  // null in mirror mode, and with --trust-git
  size_t commands;
  std::string log_path;
};

// The JSON of `status --json`, all of it printable. It never waits for the sandbox.
std::string status_report(const StatusSources& sources);

}  // namespace hermitfs
