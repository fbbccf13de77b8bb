#pragma once

// What outlives a sandbox: an archive of its work, and its history, which holds earlier
// versions of the host's own files.

#include <memory>
#include <string>
#include <vector>

#include "history/history.h"
#include "sandbox/registry.h"

namespace hermitfs {

// Makes the sandbox's history if it is missing, and takes in what hermitfs 0.1.0 kept in its place.
Result<std::unique_ptr<history::History>> open_history(const SandboxRecord& record, uint64_t quota,
                                                       const Notify& notify);

// Shortly before the sandbox expires.
WallTime time_to_save(const SandboxRecord& record);

// Saves what only the sandbox has: all but what the host gave it and still has. Returns the
// archive's path; empty if there is nothing to save.
Result<std::string> archive_work(Link& link, const SandboxRecord& record, const std::string& path);

// Takes the history from the sandbox, which must not be mounted. If it holds files that steps have
// replaced on the host, it moves to the saved work, and the result is a folder that shows each of
// them as STEP/PATH. Otherwise it is deleted, and the result is empty.
Result<std::string> keep_undo(const SandboxRecord& record);

// Says what that folder is, and how to get a file back from it.
std::string explain_kept_undo(const std::string& folder);

// Likewise moves out the host's copy of the sandbox's commits, if some have not come home, and says
// where it is.
Status keep_commits(const SandboxRecord& record, const Notify& notify);

// Oldest first.
Result<std::vector<SavedWork>> list_kept_undo();

}  // namespace hermitfs
