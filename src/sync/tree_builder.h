#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "sync/side.h"
#include "sync/sparse_writer.h"
#include "tree/pinned_tree.h"

namespace hermitfs::sync {

// Builds a tree from deltas in RelPath's order. Its folder is empty and private, so files are
// written under their own names, without the checks of an Applier.
class TreeBuilder final : public Sink {
 public:
  // Gets a file's last delta and its descriptor, once it is whole. An error ends the build.
  using OnFile = std::function<Status(const Delta&, int fd)>;

  explicit TreeBuilder(std::shared_ptr<PinnedTree> tree, OnFile on_file = nullptr)
      : tree_(std::move(tree)), on_file_(std::move(on_file)) {}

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
  OnFile on_file_;
  // A folder gets its mode and time only once it is full, since it may be read-only.
  std::vector<OpenFolder> folders_;
  SparseWriter file_;  // open from a file's first delta to its last
};

}  // namespace hermitfs::sync
