#pragma once

#include <memory>
#include <string_view>

#include "sync/content.h"
#include "sync/node.h"
#include "tree/pinned_tree.h"

namespace hermitfs::sync {

// 16 hexadecimal digits that no other call gives, in any process.
std::string unique_tag();

// ".hermitfs-", such a tag and ".tmp". No such name is ever synced.
bool is_draft_name(std::string_view name);
// A new one of those, in the folder that holds `path`.
Result<RelPath> draft_path_beside(const RelPath& path);
// Removes what a killed transfer left at `path`. Returns false, for another try, while a live Draft
// holds it, or any process holds a SwapLock on the tree.
bool reclaim_draft(PinnedTree& tree, const RelPath& path);

// A regular file, for reading; it never blocks on a FIFO.
Result<UniqueFd> open_regular(const PinnedTree& tree, const RelPath& path,
                              uint64_t* size = nullptr);

// Held while one of the user's own files may have a draft's name, so that another mirror of the
// same folder does not take it for a leftover. It never waits, and any number may be held at once.
class SwapLock {
 public:
  explicit SwapLock(const PinnedTree& tree);
  static bool is_held(const PinnedTree& tree);

 private:
  UniqueFd root_;
};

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
  void append_hole(uint64_t length);
  // For an empty draft that is only the tail of `start`, whose content is `node`'s. That part
  // counts towards the digest, and is left as a hole.
  Status continue_from(const Content& start, const Node& node);
  bool is_tail_only() const { return tail_only_; }

  // Sets the mode and the time, and returns the node as the disk keeps it. kRaced if the content is
  // not that of `wanted`.
  Result<Node> seal(const Node& wanted);
  // For a file that takes over from another, as ext4 does for a rename over one. Its content then
  // reaches the disk ahead of the other's removal, so that a power cut leaves one of the two.
  void start_writeback();
  // Closing before the rename spares the watcher a hint of a write under the final name.
  void close() { file_ = UniqueFd(); }

  const RelPath& path() const { return path_; }
  // Open for reading too, until close().
  int fd() const { return file_.get(); }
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
  bool tail_only_ = false;
};

// Gives the file `fd` the mode and time of `wanted`, and returns its attributes. A filesystem may
// keep neither.
Result<Attr> set_mode_and_time(const PinnedTree& tree, int fd, const Node& wanted);

}  // namespace hermitfs::sync
