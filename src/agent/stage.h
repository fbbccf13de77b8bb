#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "tree/pinned_tree.h"

namespace hermitfs {

// A private temporary folder in which a seed is put together. It is locked for as long as this
// object lives, which tells it from one that a killed agent left. The destructor removes it, unless
// it was published.
class Stage {
 public:
  // In `folder`, which is made if it is missing.
  static Result<std::unique_ptr<Stage>> make(const std::filesystem::path& folder);
  // Removes the stages in `folder` that no living agent holds.
  static void reclaim(const std::filesystem::path& folder);
  static bool is_stage_name(std::string_view name);

  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  ~Stage();

  const std::shared_ptr<PinnedTree>& tree() const { return tree_; }

  // Puts what it holds on the disk. Both ways to publish want that done, and flush their own
  // renames.
  Status flush() const;

  // One rename makes it its sibling `name`, which must be missing or an empty folder. False if
  // something else is there.
  Result<bool> publish_as(const std::string& name, uint32_t mode);
  // Moves what it holds into the folder that it is in. Folders of the same name are merged, and
  // anything else of the same name is replaced. This is many renames, and safe to repeat.
  Status publish_by_merging();

 private:
  Stage() = default;
  Status merge(const RelPath& from, const RelPath& to);
  Status merge_entry(const RelPath& from, const Attr& attr, const RelPath& to);

  std::shared_ptr<PinnedTree> folder_;
  RelPath name_;  // in folder_
  UniqueFd lock_;
  std::shared_ptr<PinnedTree> tree_;
};

}  // namespace hermitfs
