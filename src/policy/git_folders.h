#pragma once

#include <map>
#include <mutex>
#include <set>

#include "policy/rules.h"
#include "tree/tree.h"

namespace hermitfs {

// Which folders of a sandbox are git's. git looks for a repository's entries first and opens the
// config afterwards, and in between a sandbox has two moves:
// - It takes those entries away. So a name once seen at a path counts for the life of the mount.
// - It makes the same path lead to another folder, by a symlink. Nobody can tell which path an open
//   came by, so once a way to such entries has been redirected, every folder is suspect.
// For any thread.
class GitFolders {
 public:
  enum class Standing { kOutside, kSuspect, kInside };
  // Past this much memory, every folder is suspect.
  static constexpr size_t kMaxBytes = 32 << 20;

  explicit GitFolders(Tree& tree, size_t max_bytes = kMaxBytes) : tree_(tree), room_(max_bytes) {}

  // The host has been shown something at `path`, or is making it.
  void saw(const RelPath& path);
  void saw(const RelPath& folder, GitShape shape);
  // The kernel may now pass through `path`, and so reach `destination`: for a folder, itself.
  void saw_way(const RelPath& path, const RelPath& destination);
  // What is known at and below `from` holds at `to` as well.
  void copy(const RelPath& from, const RelPath& to);

  // kInside if `path` is below `.git` or a folder of git's shape, and is not a branch, a tag or a
  // log of one, which may have any name.
  Standing standing(const RelPath& path);

 private:
  bool is_git(const RelPath& folder);
  bool seen_as_git(const RelPath& folder) const;
  // These need the lock.
  void record(const RelPath& folder, GitShape shape);
  void spend(size_t bytes);
  bool may_lead_to_git(const RelPath& way) const;

  Tree& tree_;
  mutable std::mutex mutex_;  // guards the rest; never held while calling tree_
  std::map<RelPath, GitShape> shapes_;
  std::map<RelPath, RelPath> links_;  // where each symlink led when it was last seen
  std::set<RelPath> left_;            // where a path once led that now leads elsewhere
  size_t room_;
  bool all_suspect_ = false;
};

}  // namespace hermitfs
