#pragma once

#include <map>
#include <memory>
#include <set>
#include <unordered_map>
#include <vector>

#include "base/rel_path.h"
#include "base/unique_fd.h"
#include "tree/events.h"
#include "tree/pinned_tree.h"

namespace hermitfs {

// Whether other machines can write to the filesystem of `fd`, which inotify would not report.
bool is_shared_filesystem(int fd);

// How many watches one cache may take: a quarter of the user's limit, and at most 65,536.
size_t inotify_watch_share();

// Watches a PinnedTree with inotify. Its hints only name the paths to stat again. A write through a
// hard link in another folder gives no hint. One thread at a time may use an object.
class Watcher {
 public:
  struct Hint {
    bool written = false;  // the content may differ, whatever the stamp says
    bool closed = false;   // the latest write event was a close
    // The name was made, removed or moved. Watches at and below it have been dropped.
    bool renamed = false;
    uint32_t events = 0;  // how many inotify events were merged into this hint
  };

  using Move = std::pair<RelPath, RelPath>;  // from, to

  struct Hints {
    std::map<RelPath, Hint> paths;
    std::vector<Move> moves;        // of folders whose watches have followed them, in order
    std::vector<PathEvent> events;  // of watched folders' entries, if take() is asked for them
    // Events were lost, or the root is gone. All watches were dropped, and any path may differ.
    bool lost = false;
  };

  // Never fails. Where inotify is missing, used up or unreliable, every watch fails instead.
  explicit Watcher(std::shared_ptr<const PinnedTree> tree);

  // Readable when take() may have something; -1 if no watch can succeed.
  int fd() const { return inotify_.get(); }

  // Watches a folder's entries, but not its subfolders'. Call it before listing the folder. False
  // if changes there may be missed.
  bool watch(const RelPath& folder);
  // Watches only the times of a watched folder's subfolder: when it gains or loses an entry, the
  // hint names the subfolder. False if inotify's limit of watches is reached.
  bool watch_times(const RelPath& folder);
  // Gives a hint for `path` when that file gains a hard link. Only the latest 4096 are watched.
  void watch_links(const RelPath& path);
  bool watches_entries(const RelPath& folder) const;
  // How many folders are watched.
  size_t size() const { return folders_.size(); }
  // Drops every other folder's watch. `folders` includes those above them.
  void keep_only(const std::set<RelPath>& folders);
  // Gives back the watches at and below the folder, and those of watch_links() there.
  void unwatch(const RelPath& folder);

  // All that happened since the last call. It does not block. With `follow_moves`, a folder that is
  // moved between two watched folders keeps its watches where that is sure to be right.
  Hints take(bool follow_moves = false, bool with_events = false);
  // The size in bytes of the events that await take().
  int backlog() const;

 private:
  struct Folder {
    RelPath path;
    bool entries = false;  // if not, only its times are watched
  };

  bool watch_root();
  Status add(const RelPath& folder, bool entries);
  void record(int descriptor, uint32_t mask, std::string_view name, Hints& hints);
  // If it returns false, the caller must drop the watches below both paths.
  bool follow(const RelPath& from, const RelPath& to, Hints& hints);
  void drop_below(const RelPath& folder);

  std::shared_ptr<const PinnedTree> tree_;
  UniqueFd inotify_;
  std::unordered_map<int, Folder> folders_;
  std::map<RelPath, int> descriptors_;
  std::map<int, RelPath> files_;  // descriptors only grow, so the first is the oldest
  bool root_watched_ = false;
};

}  // namespace hermitfs
