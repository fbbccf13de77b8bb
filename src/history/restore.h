#pragma once

// A history as the start of another sandbox.

#include <memory>
#include <string>
#include <vector>

#include "history/history.h"
#include "policy/rules.h"
#include "sync/side.h"

namespace hermitfs::history {

// Replaces the folder `to` with the history in `from` as it is at one moment, even while a mount
// records there.
Status copy_history(const std::string& from, const std::string& to);

// Makes `folder` the workspace, also if it has been one in the other mode.
Status change_workspace(History& history, const std::string& folder, bool mirrored);

// What the sandbox and that folder last agreed on.
Result<Nodes> bases_in(History& history, Place place);

// What send_newest_tree() has sent, without the paths that the old mirror left alone.
Result<PathSet> restored_project(History& history);

// The paths that a restored sandbox does not get as the old one had them. A folder stands for all
// that it holds.
struct RestoreGaps {
  std::vector<RelPath> left_out;  // by the rules
  std::vector<RelPath> lost;      // their bytes were not kept
  std::vector<RelPath> outdated;  // they are sent as last recorded, but had stopped crossing
  bool had_repository = false;
  // Deleted files that a lost one may stem from. A pull leaves them on the host.
  std::vector<RelPath> undeleted;
};

// Sends the newest tree as a seed's deltas. For a lost version it sends the workspace's file, if
// there is one. The history then knows the tree that was sent, so no gap is taken for a deletion.
// `workspace` may be null.
Result<RestoreGaps> send_newest_tree(History& history, const std::shared_ptr<PinnedTree>& workspace,
                                     const Rules& rules, sync::Sink& sink);

}  // namespace hermitfs::history
