#pragma once

// What outlives a sandbox: an archive of its work, and a mirror's undo store, which holds earlier
// versions of the host's own files.

#include <string>
#include <vector>

#include "sandbox/registry.h"

namespace hermitfs {

// Shortly before the sandbox expires.
WallTime time_to_save(const SandboxRecord& record);

// Saves what only the sandbox has: all but what the host gave it and still has. Returns the
// archive's path; empty if there is nothing to save.
Result<std::string> archive_work(Link& link, const SandboxRecord& record, const std::string& path);

// Moves the undo store out of the sandbox's folder, which is about to be deleted. Returns a folder
// that shows each version as STEP/PATH; empty if the store held none. The sandbox must not be
// mounted.
Result<std::string> keep_undo(const SandboxRecord& record);

// Says what that folder is, and how to get a file back from it.
std::string explain_kept_undo(const std::string& folder);

// Likewise moves out the host's copy of the sandbox's commits, if some have not come home, and says
// where it is.
Status keep_commits(const SandboxRecord& record, const Notify& notify);

// Oldest first.
Result<std::vector<SavedWork>> list_kept_undo();

}  // namespace hermitfs
