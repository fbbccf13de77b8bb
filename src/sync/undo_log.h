#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/unique_fd.h"
#include "sync/node.h"
#include "tree/pinned_tree.h"

namespace hermitfs::sync {

// What syncs changed on the host, and the content that they replaced. Changes are grouped in steps.
// A step is a numbered folder with a log and the kept files. An entry is written before its change
// is made, so a crash may leave an entry without a change, but never the reverse.
class UndoLog {
 public:
  static constexpr size_t kMaxSteps = 100;

  struct Owner {
    uint32_t user = 0;
    uint32_t group = 0;
    HERMITFS_FIELDS(user, group)
  };

  struct Entry {
    RelPath path;
    Node before;
    Node after;
    std::string target;  // if `before` is a symlink
    uint64_t file = 0;   // holds the content of `before`; 0 for none
    // `before` was put there by an earlier entry of this step, so it need not be kept.
    bool intermediate = false;
    // Each of the next two makes an entry by itself, without a path.
    uint64_t joins_step = 0;  // this step is undone together with all from that one on
    bool held_deletions = false;
    bool appended = false;       // `after` begins with `before`, so nothing had to be kept
    std::optional<Owner> owner;  // of a folder or symlink; a kept file has its own
    bool kept_as_is = false;     // nobody could write to the kept file any more
    HERMITFS_FIELDS(path, before, after, target, file, intermediate, joins_step, held_deletions,
                    appended, owner, kept_as_is)
  };

  static Result<std::unique_ptr<UndoLog>> open(std::string folder, uint64_t quota);
  // Changes nothing. kDamaged if a step in `folder` cannot be undone whole.
  static Status check(const std::string& folder);

  // Whether a file that takes `bytes` could be kept, with every earlier step out of the way.
  Status check_room(uint64_t bytes) const;
  // See ApplyHooks::before_change().
  Status keep(PinnedTree& tree, const RelPath& path, const Node& before, const Node& after,
              bool appends);
  // Takes back the latest keep().
  void cancel();
  Status note_held_deletions();

  // Later changes go into a new step, whose number is returned.
  uint64_t cut();
  // As cut(), and makes one undo of all the steps from `first` on.
  Status join_since(uint64_t first);

  size_t depth() const;
  // The steps that the next undo covers, the latest first. kDamaged if the log of one is
  // unreadable: that step is then set aside, with the files that it kept.
  Result<std::vector<uint64_t>> latest_steps();
  // As many as can be read. `is_whole` is set to false if the log goes on after them.
  Result<std::vector<Entry>> entries(uint64_t step, bool* is_whole = nullptr) const;
  // The numbers of the step's kept files.
  std::vector<uint64_t> files(uint64_t step) const;
  std::string step_folder(uint64_t step) const;
  std::string file_path(uint64_t step, uint64_t file) const;
  // Deletes a step. Its `spared` files, given in rising order, stay until the quota needs the room.
  void retire(uint64_t step, const std::vector<uint64_t>& spared);

  // What was written since the last call, as paths in the log's folder. Past kMaxPathsToFlush, the
  // rest is left out.
  std::set<std::string> take_unflushed() { return std::exchange(unflushed_, {}); }

 private:
  struct StepInfo {
    uint64_t bytes = 0;  // of its kept files and its log
    bool undoable = true;
  };

  // A file that the current step has put on the host.
  struct Written {
    Digest digest;
    bool only_appended = false;  // so the file still holds the only copy of its earlier content
  };

  UndoLog(std::string folder, uint64_t quota) : folder_(std::move(folder)), quota_(quota) {}
  std::string log_path(uint64_t step) const { return step_folder(step) + "/log"; }
  void measure(uint64_t step);
  Status begin_step();
  uint64_t total_bytes() const;
  void make_room(uint64_t bytes);
  Status check_log_room() const;
  Status append(const Entry& entry);
  void set_log_size(uint64_t size);
  Status store(PinnedTree& tree, const Entry& entry);
  void remember(const Entry& entry);
  void note_unflushed(const std::string& path);
  Error set_aside(uint64_t step);

  const std::string folder_;
  const uint64_t quota_;
  std::map<uint64_t, StepInfo> steps_;
  std::set<std::string> unflushed_;

  // The step that changes go into. It has no folder until the first.
  uint64_t current_ = 1;
  UniqueFd log_;
  uint64_t log_size_ = 0;
  uint64_t files_ = 0;
  std::unordered_map<RelPath, Written> written_;  // the latest ones
  // For cancel().
  Entry latest_;
  uint64_t latest_file_bytes_ = 0;
  uint64_t log_size_before_latest_ = 0;
};

}  // namespace hermitfs::sync
