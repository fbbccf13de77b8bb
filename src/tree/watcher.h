#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "base/rel_path.h"
#include "base/unique_fd.h"
#include "tree/pinned_tree.h"

namespace hermitfs {

// Whether other machines can write to the filesystem of `fd` without this kernel hearing of it.
bool is_shared_filesystem(int fd);

// Hints, from inotify, about where a PinnedTree changed: look again at what they name. Nothing is
// heard of a write through a hard link in another folder. One thread at a time may use an object.
class Watcher {
 public:
  struct Hint {
    bool written = false;  // the content may differ, whatever the stamp says
    bool closed = false;   // the last thing heard was a writer's close
    // The name was made, removed or moved. Watches at and below it have been dropped.
    bool renamed = false;
    uint32_t events = 0;  // that it stands for
  };

  struct Hints {
    std::map<RelPath, Hint> paths;
    // Events were lost, or the root is gone: all watches have been dropped, and anything may
    // differ.
    bool lost = false;
  };

  // Never fails: where inotify is missing, used up or not to be trusted, no watch succeeds.
  explicit Watcher(std::shared_ptr<const PinnedTree> tree);

  // Readable when take() may have something; -1 if no watch can succeed.
  int fd() const { return inotify_.get(); }

  // Watches a folder's entries, not its subfolders'. Watch first, then list. False if changes
  // there may go unheard.
  bool watch(const RelPath& folder);
  // For a subfolder of a watched folder: hints at it when it gains or loses an entry, which moves
  // its times, and not at the entry. False if no watches are left.
  bool watch_times(const RelPath& folder);
  // Hints at `path` when that file gains a hard link. Only the latest few thousand are kept.
  void watch_links(const RelPath& path);

  // All that happened since the last call. It does not block.
  Hints take();

 private:
  struct Folder {
    RelPath path;
    bool entries = false;  // if not, only its times are watched
  };

  bool watch_root();
  bool watches_entries(const RelPath& folder) const;
  Status add(const RelPath& folder, bool entries);
  void record(int descriptor, uint32_t mask, std::string_view name, Hints& hints);
  void drop_below(const RelPath& folder);

  std::shared_ptr<const PinnedTree> tree_;
  UniqueFd inotify_;
  std::unordered_map<int, Folder> folders_;
  std::map<RelPath, int> descriptors_;
  std::map<int, RelPath> files_;  // descriptors only grow, so the first is the oldest
  bool root_watched_ = false;
};

}  // namespace hermitfs
