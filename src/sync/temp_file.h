#pragma once

#include <memory>
#include <string_view>

#include "sync/content.h"
#include "sync/sparse_writer.h"
#include "tree/pinned_tree.h"
#include "tree/temp_entry.h"

namespace hermitfs::sync {

// Removes a temporary file that a killed transfer left. Returns false, for a later try, while a
// live TempFile holds the file, while it is open for writing, or while any process holds a SwapLock
// on the tree. Anything but a regular file is left for a minute.
bool remove_if_abandoned(PinnedTree& tree, const RelPath& path);

// Held while one of the user's own files may have a temporary name, so that no mirror of the same
// folder deletes it as abandoned. It never waits, and any number may be held at once.
class SwapLock {
 public:
  explicit SwapLock(const PinnedTree& tree);
  static bool is_held(const PinnedTree& tree);

 private:
  UniqueFd root_;
};

// New content, staged under a temporary name beside its target.
class TempFile {
 public:
  static Result<std::unique_ptr<TempFile>> file_beside(PinnedTree& tree, const RelPath& target,
                                                       uint32_t mode);
  static Result<std::unique_ptr<TempFile>> symlink_beside(PinnedTree& tree, const RelPath& target,
                                                          const std::string& content);

  Status append(std::string_view data);
  void append_hole(uint64_t length);
  // Makes an empty TempFile hold only what is appended to `start`, whose content must be `node`'s.
  // That first part counts towards the digest, and is left as a hole.
  Status continue_from(const Content& start, const Node& node);
  bool is_tail_only() const { return tail_only_; }

  // Sets the mode and the time, and returns the node as the disk keeps it. kRaced if the content is
  // not that of `wanted`.
  Result<Node> seal(const Node& wanted);
  // Starts writing to the disk, as ext4 does for a rename over a file. The content then lands ahead
  // of the old file's removal, so that a power cut leaves one of the two.
  void start_writeback();
  // Closing before the rename spares the watcher a hint of a write under the final name.
  void close() { file_.fd = UniqueFd(); }

  const RelPath& path() const { return entry_.path(); }
  // Open for reading too, until close().
  int fd() const { return file_.fd.get(); }
  void was_moved() { entry_.was_moved(); }

 private:
  TempFile(PinnedTree& tree, RelPath path) : tree_(tree), entry_(tree, std::move(path)) {}

  PinnedTree& tree_;
  SparseWriter file_;
  TempEntry entry_;  // goes first, while the file is still locked
  Hasher hasher_;
  bool tail_only_ = false;
};

// Gives the file `fd` the mode and time of `wanted`, and returns its attributes. A filesystem may
// keep neither.
Result<Attr> set_mode_and_time(const PinnedTree& tree, int fd, const Node& wanted);

}  // namespace hermitfs::sync
