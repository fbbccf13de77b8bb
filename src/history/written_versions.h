#pragma once

#include <memory>
#include <vector>

#include "history/history.h"
#include "history/write_log.h"
#include "policy/rules.h"

namespace hermitfs::history {

// A snapshot's changes, as the two steps that they become.
struct SnapshotParts {
  Nodes by_mount;
  Nodes& found;  // all that the snapshot has; what differs from `by_mount` is the sandbox's work
};

struct WrittenSource {
  std::shared_ptr<PinnedTree> workspace;
  const Rules& rules;
  bool is_own = false;                     // a person wrote them
  std::vector<const WrittenFiles*> files;  // the oldest first
};

// Stores the versions that were written through the mount. Where the snapshot has found another
// one, the written one goes into `parts.by_mount`, and the other into `parts.found`.
Status add_written_versions(History& history, const WrittenSource& source, SnapshotParts& parts);

}  // namespace hermitfs::history
