#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "agent/agent.h"
#include "agent/hard_link_watcher.h"
#include "base/digest.h"
#include "tree/watcher.h"
#include "wire/file_messages.h"

namespace hermitfs {

// Keeps the host's listings right: it watches what it lists, and pushes what changes there.
class ChangeFeed {
 public:
  ChangeFeed(Agent& agent, std::shared_ptr<PinnedTree> tree);
  ~ChangeFeed();

  Status list(const msg::List& request);
  // False if some of the folders are there and cannot be watched.
  bool watch(const msg::Watch& request);
  void unwatch(const std::vector<RelPath>& folders);
  // Watches and lists a folder that was just made. Nothing if it is not empty any more.
  std::optional<msg::Listing> list_empty(const RelPath& folder);
  // The host has this file's content, and must learn if it can be written under another name.
  void watch_links(const RelPath& path) { watcher_->watch_links(path); }

  // Sends what has changed so far.
  void report();
  void report_for_barrier();
  // As report(), just after a request of the host's own: what happened at `paths`, or to the files
  // in `effects`, goes into `effects` instead.
  void report_with_effects(const std::vector<RelPath>& paths, msg::Effects& effects,
                           const std::optional<Watcher::Move>& rename = std::nullopt);
  // Call this after reading names for the host. If a folder had moved by then, what was read under
  // its old path is wrong, so the host must not keep it across the move.
  void note_read() { read_behind_events_ |= watcher_->backlog() > 0; }

 private:
  // Returns the number of entries; adds the subfolders to `found`.
  Result<size_t> list_one(const msg::List::Wanted& wanted, std::vector<RelPath>& found);
  // Watches the times of a watched folder's subfolder, and reads `attr` again. False if it cannot.
  bool watch_entry(const RelPath& path, Attr& attr);
  bool watch_hard_link(const RelPath& path, Attr& attr);
  void report_lapsed_links();
  Watcher::Hints take_hints();
  std::vector<msg::Change> stat_hints(Watcher::Hints hints);
  void send(Watcher::Hints hints);
  void send(std::vector<msg::Change> changes, std::vector<PathEvent> events);
  void listen();
  void check_root_and_space();
  void review_watches(int round);
  void reset_watches();
  Digest mounts_inside() const;
  void after(Clock::duration delay, std::function<void()> callback);

  Agent& agent_;
  const std::shared_ptr<PinnedTree> tree_;
  std::optional<Watcher> watcher_;
  HardLinkWatcher hard_links_{tree_};
  bool lacked_watch_ = false;  // since the last review
  UniqueFd mount_table_;
  Digest mounts_;
  uint64_t free_blocks_ = 0;
  bool read_behind_events_ = false;
  const std::shared_ptr<Done> alive_ = std::make_shared<Done>();  // for timers that outlive this
};

}  // namespace hermitfs
