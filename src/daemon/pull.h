#pragma once

#include <string>
#include <vector>

#include "daemon/mirror.h"
#include "wire/link.h"

namespace hermitfs {

struct PullOptions {
  std::string destination;  // absolute; it is made if missing, but its parent is not
  bool dry_run = false;
  bool accept_deletes = false;
  // The sandbox's own. What was put in each destination is remembered there.
  std::string state_folder;
  std::string sandbox_id;
};

struct Pulled {
  SyncReport report;
  // A printable line for each change, such as "add src/main.c".
  std::string changes;
};

// Brings the destination up to date with the sandbox's workspace, under the destination's rules. It
// replaces and deletes only what an earlier pull put there. One at a time on a Link, and none while
// the Link has a Mirror.
Result<Pulled> pull(Link& link, const PullOptions& options, const SyncProgress& progress);

}  // namespace hermitfs
