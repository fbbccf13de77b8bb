#pragma once

// What outlives a sandbox: an archive of its work, and its history, which holds earlier
// versions of the host's own files.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "history/history.h"
#include "sandbox/kept_history.h"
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

struct KeptHistory {
  std::optional<NamedHistory> history;  // absent if it held nothing
  // A folder with the host's files that steps have replaced, each as STEP/PATH; empty for none.
  std::string undo;

  // Sentences that say what is kept, and how to use it.
  std::vector<std::string> explain() const;
  void announce(const Notify& notify) const;
};

// Takes the history from the sandbox, which must not be mounted, and keeps it with a copy of the
// sandbox's commits. See NamedHistory::awaits_successor.
Result<KeptHistory> keep_history(const SandboxRecord& record, bool awaits_successor);

// Moves out the host's copy of the sandbox's commits, if some have not come home, and says where it
// is. That one is never pruned.
Status keep_commits(const SandboxRecord& record, const Notify& notify);

// What keep_commits() has moved out. Each has its sandbox's id for a source.
std::vector<SavedWork> saved_commits();

// The KeptHistory::undo of those that have one.
std::vector<SavedWork> kept_undo_in(const std::vector<NamedHistory>& histories);

}  // namespace hermitfs
