#pragma once

#include <string>

#include "tree/temp_name.h"
#include "tree/tree.h"

namespace hermitfs {

// 16 hexadecimal digits that no other call gives, in any process.
std::string unique_tag();
// A new temporary name, in the folder that holds `path`.
Result<RelPath> temp_path_beside(const RelPath& path);

// A temporary name in a workspace, under which an entry is made and from which it is renamed into
// place. Until then, the destructor removes whatever has that name.
class TempEntry {
 public:
  // `path` is from temp_path_beside().
  TempEntry(Tree& tree, RelPath path) : tree_(tree), path_(std::move(path)) {}
  TempEntry(const TempEntry&) = delete;
  TempEntry& operator=(const TempEntry&) = delete;
  ~TempEntry();

  const RelPath& path() const { return path_; }
  // `flags` as for Tree::rename().
  Status rename_to(const RelPath& target, unsigned flags);
  // For a caller that has renamed it in a way of its own, or must keep what has the name.
  void was_moved() { is_present_ = false; }

 private:
  Tree& tree_;
  const RelPath path_;
  bool is_present_ = true;
};

}  // namespace hermitfs
