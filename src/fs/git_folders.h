#pragma once

#include <map>
#include <mutex>

#include "tree/rules.h"
#include "tree/tree.h"

namespace hermitfs {

// Which folders of a sandbox are git's. git looks for a repository's entries before it reads the
// config, so a sandbox could take them away in between: a name once seen at a path counts for as
// long as the mount lives. For any thread.
class GitFolders {
 public:
  // Past this much memory, every folder counts as git's.
  static constexpr size_t kMaxBytes = 32 << 20;

  explicit GitFolders(Tree& tree, size_t max_bytes = kMaxBytes) : tree_(tree), room_(max_bytes) {}

  // The host has been shown something at `path`, or is making it.
  void saw(const RelPath& path);
  void saw(const RelPath& folder, GitShape shape);
  // What is known at and below `from` holds at `to` as well.
  void copy(const RelPath& from, const RelPath& to);

  // True if `path` is below `.git` or a folder of git's shape, and is not a branch, a tag or a log
  // of one, which may have any name.
  bool holds(const RelPath& path);

 private:
  bool is_git(const RelPath& folder);
  bool seen_as_git(const RelPath& folder) const;
  void record(const RelPath& folder, GitShape shape);

  Tree& tree_;
  mutable std::mutex mutex_;  // guards the next two; never held while calling tree_
  std::map<RelPath, GitShape> shapes_;
  size_t room_;  // 0 once something could not be recorded
};

}  // namespace hermitfs
