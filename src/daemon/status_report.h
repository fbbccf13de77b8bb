#pragma once

#include <string>

#include "daemon/mount_mode.h"
#include "daemon/mount_request.h"
#include "sandbox/sandbox.h"

namespace hermitfs {

struct StatusSources {
  const MountRequest& request;
  const Sandbox& sandbox;
  const Link& link;
  const MountMode& mode;
  size_t commands;
  std::string log_path;
};

// The JSON of `status --json`, all of it printable. It never waits for the sandbox.
std::string status_report(const StatusSources& sources);

}  // namespace hermitfs
