#pragma once

// What a mirror's first sync makes of the files that the sandbox has already.

#include <map>
#include <optional>
#include <set>

#include "sync/problems.h"
#include "sync/sync_state.h"

namespace hermitfs::sync {

// The error code of a first sync that was refused. Neither side has been changed.
inline constexpr int kHoldsProject = ENOTEMPTY;

struct FirstSync {
  enum class Policy {
    kLeaveAlone,     // they stay in the sandbox, and give way to the host's files
    kRefuseProject,  // likewise, unless they are another version of the host's project
    kAdopt,          // they come down
  };

  Policy policy = Policy::kLeaveAlone;
  // For kAdopt: the versions that both sides stem from. Without them the sandbox's files count as
  // the newer ones, and nothing counts as deleted.
  std::optional<std::map<RelPath, Node>> ancestors;
  // For kAdopt: if it is given, the sandbox's other paths are left alone, such as its image's.
  std::optional<std::set<RelPath>> project;
};

// Gives each row its first baseline entry. Except for kLeaveAlone, the host's scan must be whole.
Status set_first_baseline(SyncState& sync_state, const FirstSync& first_sync, Problems& problems);

// For a mirror that has synced before: with kAdopt, what it has left alone now comes down. Returns
// whether there was any.
bool adopt_left_alone(SyncState& sync_state, const FirstSync& first_sync);

}  // namespace hermitfs::sync
