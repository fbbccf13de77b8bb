#pragma once

#include <memory>
#include <vector>

#include "sync/side.h"
#include "tree/pinned_tree.h"

namespace hermitfs::sync {

// Builds a tree from the steps of send_diff(). Its folder is empty and hidden from others, so files
// are written under their own names, without the guards of an Applier.
class TreeBuilder final : public Sink {
 public:
  explicit TreeBuilder(std::shared_ptr<PinnedTree> tree) : tree_(std::move(tree)) {}

  Status apply(std::vector<Step> steps) override;
  // Fails if the last file is not whole.
  Status finish();

 private:
  struct OpenFolder {
    RelPath path;
    AttrChange attributes;
  };

  Status store(const Step& step);
  Status write(const Step& step);
  Status leave_folders(const RelPath& next);

  std::shared_ptr<PinnedTree> tree_;
  // A folder gets its mode and time only once it is full, since it may be read-only.
  std::vector<OpenFolder> folders_;
  UniqueFd file_;
  uint64_t size_ = 0;  // of file_, so far
};

}  // namespace hermitfs::sync
