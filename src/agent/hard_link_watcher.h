#pragma once

#include <map>
#include <memory>
#include <vector>

#include "base/clock.h"
#include "base/unique_fd.h"
#include "tree/pinned_tree.h"

namespace hermitfs {

// Watches files that have several names, since a write under one name raises no event in the
// folder of another. A watch lapses with the file's first change, or when it gets old. Together
// they take at most a quarter of the user's inotify watches.
class HardLinkWatcher {
 public:
  static constexpr Clock::duration kLife = 5min;

  explicit HardLinkWatcher(std::shared_ptr<const PinnedTree> tree, TimeSource now = Clock::now)
      : tree_(std::move(tree)), now_(std::move(now)) {}

  // Readable when take_lapsed() has something; -1 before the first watch.
  int fd() const { return inotify_.get(); }
  // Watches the file, and reads `attr` again. False if it cannot.
  bool watch(const RelPath& path, Attr& attr);
  // The files that are not watched any more. It does not block.
  std::vector<FileId> take_lapsed();

 private:
  struct Watch {
    FileId id;
    Clock::time_point since;
  };

  const std::shared_ptr<const PinnedTree> tree_;
  const TimeSource now_;
  UniqueFd inotify_;
  std::map<int, Watch> watches_;  // descriptors only grow, so the first is the oldest
};

}  // namespace hermitfs
