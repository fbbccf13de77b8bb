#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "tree/pinned_tree.h"

namespace hermitfs {

// A private folder in which a seed is staged. It is flocked while this object lives, which tells it
// from one that a killed agent left. The destructor removes it, unless it was published.
class Stage {
 public:
  // In `folder`, which is made if it is missing.
  static Result<std::unique_ptr<Stage>> make(const std::filesystem::path& folder);
  // Removes the stages in `folder` that no living agent holds.
  static void remove_abandoned(const std::filesystem::path& folder);
  // Likewise for a workspace that is in use. Such a stage lies in a folder that no scan enters and
  // no mount lists, which goes with the last stage in it.
  static Result<std::unique_ptr<Stage>> make_hidden(const std::string& root);
  static void remove_abandoned_hidden(const std::string& root);
  static bool is_stage_name(std::string_view name);

  ~Stage();

  const std::shared_ptr<PinnedTree>& tree() const { return tree_; }

  // Of a hidden stage: where it lies in the workspace.
  Result<RelPath> path_in_root() const;

  // Puts its content on the disk. Call it before publishing, which flushes only the renames.
  Status flush() const;

  // Renames it to its sibling `name`, which must be missing or an empty folder. False if it is not.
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
