#pragma once

#include <map>
#include <set>

#include "base/mutex.h"
#include "policy/rules.h"
#include "tree/tree.h"

namespace hermitfs {

// Tracks which folders of a sandbox are git metadata. git first looks for a repository's marker
// entries (see GitShape) and then opens its config. In between, a hostile sandbox could:
// - remove the markers. So a marker once seen at a path counts for the life of the mount.
// - redirect the path to another folder with a symlink. An open does not say which path it came by,
//   so once a path to markers has been redirected, every folder is suspect.
// Thread-safe.
class GitFolders {
 public:
  enum class Location { kOutside, kSuspect, kInside };
  // Past this much memory, every folder is suspect.
  static constexpr size_t kMaxBytes = 32 << 20;

  explicit GitFolders(Tree& tree, size_t max_bytes = kMaxBytes)
      : tree_(tree), bytes_left_(max_bytes) {}

  // The host has been shown something at `path`, or is making it.
  void note_entry(const RelPath& path);
  void note_shape(const RelPath& folder, GitShape shape);
  // The kernel may now resolve `path` to `destination`: a symlink's target, or a folder itself.
  void note_destination(const RelPath& path, const RelPath& destination);
  // For a rename: what is known at and below `from` now also holds at `to`.
  void copy(const RelPath& from, const RelPath& to);
  // Likewise for the symlinks, so that a rename by the sandbox cannot hide a redirection.
  void copy_links(const RelPath& from, const RelPath& to);

  // kInside if `path` is below `.git` or a folder of git's shape, and is not a branch, a tag or a
  // log of one, which may have any name. kSuspect if git might still reach it.
  Location locate(const RelPath& path);

 private:
  bool is_git(const RelPath& folder);
  GitShape seen_shape(const RelPath& folder) const;
  void record(const RelPath& folder, GitShape shape) REQUIRES(mutex_);
  void charge(size_t bytes) REQUIRES(mutex_);
  RelPath moved(const RelPath& path, const RelPath& from, const RelPath& to) REQUIRES(mutex_);
  bool may_lead_to_git(const RelPath& target) const REQUIRES(mutex_);

  Tree& tree_;
  mutable Mutex mutex_;  // never held while calling tree_
  std::map<RelPath, GitShape> shapes_ GUARDED_BY(mutex_);
  std::map<RelPath, RelPath> links_ GUARDED_BY(mutex_);  // each symlink's latest destination
  std::set<RelPath> old_targets_ GUARDED_BY(mutex_);     // of symlinks that were redirected
  size_t bytes_left_ GUARDED_BY(mutex_);
  bool all_suspect_ GUARDED_BY(mutex_) = false;
};

}  // namespace hermitfs
