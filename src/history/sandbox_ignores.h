#pragma once

// In remote mode the sandbox's .gitignore files may leave out paths that the host's rules let
// cross, until a pull brings those files. Such a line must not end the recording of the project.

#include <atomic>
#include <vector>

#include "history/history.h"
#include "policy/rules.h"

namespace hermitfs::history {

// For one thread at a time, but for has_once_recorded().
class SandboxIgnores {
 public:
  explicit SandboxIgnores(History& history) : history_(history) {}

  // Takes in what the agent reports for a path, under the host's `rules`.
  Status note(const Rules& rules, const RelPath& path, const Node& reported);

  // Whether the open session leaves out a path that git tracks. Nothing may be recorded from it.
  bool hides_tracked() const { return hides_tracked_; }
  // For the next session. The host's rules list only the tracked paths that its own files ignore.
  RuleSet rules_for_agent(const Rules& rules);

  // The other paths that only the sandbox leaves out, and of which the history has earlier files.
  bool has_once_recorded() const { return has_once_recorded_; }
  Result<std::vector<RelPath>> once_recorded(const Rules& rules);

 private:
  Result<bool> has_recorded_file(const RelPath& top);

  History& history_;
  PathSet tracked_;  // files
  bool hides_tracked_ = false;
  PathSet once_recorded_;
  std::atomic<bool> has_once_recorded_ = false;
};

}  // namespace hermitfs::history
