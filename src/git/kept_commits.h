#pragma once

// What becomes of a sandbox's commits when the sandbox goes.

#include <string>
#include <vector>

#include "wire/link.h"

namespace hermitfs::git {

// True if hermitfs made the repository at the link's root, and the host's has all that its refs
// reach. A rescue need not save such a one. Otherwise this tries to bring the store up to date.
bool is_repository_at_home(Link& link, const std::string& state_folder);

// If the store has something that the host's repository lacks, moves it out of the sandbox's state
// folder, to stay. Returns its new path, or nothing.
Result<std::string> keep_commits(const std::string& state_folder, const std::string& sandbox_id);

// Whether the host has a copy of the repository of the sandbox with this state folder.
Result<bool> has_repository_copy(const std::string& state_folder);

// Has the sandbox with the state folder `to` get the repository that the one of `from` had, with
// its branches and commits, at its next mount without one. They may be the same folder. It does
// nothing unless the host has a copy of that repository.
Status copy_for_restore(const std::string& from, const std::string& to);

// Every path that keep_commits() has returned, and that is still there, by name.
std::vector<std::string> list_kept_commits();

// Whether `path` is one that keep_commits() returned. No other folder may be opened as a Store,
// since git would obey its config.
bool is_kept_commits(const std::string& path);

// Says what that folder is, and how to get the commits from it.
std::string explain_kept_commits(const std::string& path);

}  // namespace hermitfs::git
