#pragma once

#include <memory>
#include <string_view>

#include "sync/node.h"
#include "tree/pinned_tree.h"

namespace hermitfs::sync {

// ".hermitfs-", 16 hexadecimal digits and ".tmp". No such name is ever synced.
bool is_draft_name(std::string_view name);
// A new one of those, in the folder that holds `path`.
Result<RelPath> draft_path_beside(const RelPath& path);
// Removes what a killed transfer left at `path`, unless a live Draft holds it.
void reclaim_draft(PinnedTree& tree, const RelPath& path);

// A regular file, for reading; it never blocks on a FIFO.
Result<UniqueFd> open_regular(const PinnedTree& tree, const RelPath& path);

// A file being put together beside its target. Whatever has its name goes when the object does.
class Draft {
 public:
  static Result<std::unique_ptr<Draft>> file_beside(PinnedTree& tree, const RelPath& target,
                                                    uint32_t mode);
  static Result<std::unique_ptr<Draft>> symlink_beside(PinnedTree& tree, const RelPath& target,
                                                       const std::string& content);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  Status append(std::string_view data);
  // Sets the mode and the time, and returns the node as the disk keeps it. kRaced if the content is
  // not that of `wanted`.
  Result<Node> seal(const Node& wanted);
  // A file that replaces another starts for the disk now, so that a power cut is unlikely to leave
  // neither. Closing before the rename spares the watcher a hint of a write under the final name.
  void close(bool replaces);

  const RelPath& path() const { return path_; }
  // Its name is free again.
  void was_moved() { present_ = false; }

 private:
  Draft(PinnedTree& tree, RelPath path) : tree_(tree), path_(std::move(path)) {}

  PinnedTree& tree_;
  const RelPath path_;
  bool present_ = true;
  UniqueFd file_;
  Hasher hasher_;
  uint64_t size_ = 0;
  bool ends_in_hole_ = false;
};

}  // namespace hermitfs::sync
