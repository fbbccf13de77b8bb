#pragma once

#include "history/version.h"

namespace hermitfs::history {

// The paths that were written through the mount, to tell those changes from a command's.
class MountWrites {
 public:
  // With `below`, also all that it holds, as for a rename.
  void add(const RelPath& path, bool below) {
    paths_.insert(path);
    if (below) folders_.insert(path);
  }
  void merge(MountWrites&& other) {
    paths_.merge(other.paths_);
    folders_.merge(other.folders_);
  }

  bool empty() const { return paths_.empty() && folders_.empty(); }
  bool contains(const RelPath& path) const {
    return paths_.contains(path) || is_within(folders_, path.parent());
  }
  // As contains(), and a later change of that path is not the mount's unless it is added again.
  bool take(const RelPath& path) { return paths_.erase(path) > 0 || contains(path); }

 private:
  PathSet paths_;
  PathSet folders_;
};

}  // namespace hermitfs::history
