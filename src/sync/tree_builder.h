#pragma once

#include <memory>
#include <vector>

#include "sync/side.h"
#include "sync/sparse_writer.h"
#include "tree/pinned_tree.h"

namespace hermitfs::sync {

// Builds a tree from the deltas of send_diff(). Its folder is empty and private, so files are
// written under their own names, without the checks of an Applier.
class TreeBuilder final : public Sink {
 public:
  explicit TreeBuilder(std::shared_ptr<PinnedTree> tree) : tree_(std::move(tree)) {}

  Status apply(std::vector<Delta> deltas) override;
  // Fails if the last file is not whole.
  Status finish();

 private:
  struct OpenFolder {
    RelPath path;
    AttrChange attributes;
  };

  Status store(const Delta& delta);
  Status write(const Delta& delta);
  Status leave_folders(const RelPath& next);

  std::shared_ptr<PinnedTree> tree_;
  // A folder gets its mode and time only once it is full, since it may be read-only.
  std::vector<OpenFolder> folders_;
  SparseWriter file_;  // open from a file's first delta to its last
};

}  // namespace hermitfs::sync
