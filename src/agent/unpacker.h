#pragma once

#include <memory>
#include <vector>

#include "tree/pinned_tree.h"
#include "wire/parcel.h"

namespace hermitfs {

// Builds a tree from its pieces, in an empty folder.
class Unpacker {
 public:
  explicit Unpacker(std::shared_ptr<PinnedTree> tree) : tree_(std::move(tree)) {}

  Status add(const Piece& piece);
  // Fails if the last file is not whole.
  Status finish();

 private:
  struct OpenFolder {
    RelPath path;
    AttrChange attributes;
  };

  Status store(const Piece& piece);
  Status write(const Piece& piece);
  Status leave_folders(const RelPath& next);

  std::shared_ptr<PinnedTree> tree_;
  // A folder gets its mode and time only once it is full: it may be read-only.
  std::vector<OpenFolder> folders_;
  UniqueFd file_;
};

}  // namespace hermitfs
