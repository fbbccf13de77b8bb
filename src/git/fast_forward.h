#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "git/store.h"
#include "policy/rules.h"

namespace hermitfs::git {

// Moves the host's HEAD on to commits from the sandbox, as far as the crossing rules allow. It
// never overwrites a change of the host's, staged or not.
class FastForward {
 public:
  // `to` descends from `from`, which is HEAD; both are the host's ids. The user has named
  // `accepted`, which lets a held path at or below them come.
  FastForward(const Workspace& workspace, const Store& store, Rules rules, Id from, Id to,
              std::vector<RelPath> accepted);

  // Changes nothing. An error says why the branch must stay, and how to go on at that mount.
  Status check(const std::string& mountpoint);
  // After check(): the workspace's paths that the commits change, and that cross freely.
  const std::vector<RelPath>& free_paths() const { return free_paths_; }

  // For files that have come by sync or `pull`: moves the index and the branch alone.
  Status move_index();
  // Writes the files as well.
  Status check_out();

 private:
  struct Change {
    RelPath path;  // in the workspace
    TreeEntry after;
    Verdict verdict;
  };

  Status check_idle() const;
  Status read_changes();
  Status check_contents_came_down() const;
  Status judge_changes();
  Result<Verdict> judge_link(const Change& change, const Rules::IsGitFolder& is_git) const;
  bool is_accepted(const Change& change) const;
  bool is_in_work_tree(const Change& change) const;
  Status check_rules(const std::string& mountpoint) const;
  Result<std::optional<RelPath>> find_own_entry_in_the_way(PinnedTree& tree,
                                                           const Change& change) const;
  Status check_own_files() const;
  Status move(const char* how);

  const Workspace& workspace_;
  const Repository& host_ = workspace_.repository;
  const Store& store_;
  const Rules rules_;
  const Id from_;
  const Id to_;
  const std::vector<RelPath> accepted_;
  Id old_tree_;
  std::vector<Change> changes_;
  std::vector<RelPath> free_paths_;
};

}  // namespace hermitfs::git
