#pragma once

#include <condition_variable>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "tree/pinned_tree.h"

namespace hermitfs::overlay {

// Whether programs use such a name for a save in progress or a backup. `exclusive` is O_EXCL.
bool looks_temporary(std::string_view name, bool exclusive);

// Programs save a file by way of a temporary name, which may belong to the other side: `a.c` by way
// of an ignored `a.c~`, or `.env` by way of `.1234.tmp`. So that the first needs no link, and the
// second never touches the workspace, such files wait in a private folder on the host. They have
// the paths there that they have on the mount, and so outlast a crash. One that is not renamed soon
// goes on to the side of its name. Thread-safe.
class Staging {
 public:
  // While it lives, nobody else moves or removes the file.
  using Claim = std::shared_ptr<void>;

  static Result<std::unique_ptr<Staging>> open(const std::string& folder);

  PinnedTree& tree() { return *tree_; }
  bool contains(const RelPath& path) const;
  // The files at and below `folder`.
  std::vector<RelPath> within(const RelPath& folder) const;
  Result<Claim> claim(const RelPath& path);

  // Before a file is made at `path`, and after it is gone or was not made after all.
  Status add(const RelPath& path);
  void forget_if_gone(const RelPath& path);

 private:
  explicit Staging(std::shared_ptr<PinnedTree> tree) : tree_(std::move(tree)) {}
  Status make_folder(const RelPath& folder) REQUIRES(mutex_);

  const std::shared_ptr<PinnedTree> tree_;
  mutable Mutex mutex_;
  std::set<RelPath> files_ GUARDED_BY(mutex_);
  std::set<RelPath> claimed_ GUARDED_BY(mutex_);
  std::condition_variable released_;
};

}  // namespace hermitfs::overlay
