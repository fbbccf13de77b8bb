#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_set>
#include <vector>

#include "base/clock.h"
#include "policy/rules.h"
#include "sync/content.h"
#include "sync/digest_cache.h"
#include "sync/side.h"
#include "tree/pinned_tree.h"
#include "tree/tree_walk.h"
#include "tree/watcher.h"

namespace hermitfs::sync {

// ESTALE also for a root that was deleted while a bind mount kept it in view: it is gone, not
// empty.
Status check_not_removed(PinnedTree& tree);

// The scan: what one tree holds, kept current at a cost that follows the changes. A path is in it
// only below folders that are. One thread at a time may use an object.
class Index {
 public:
  struct Record {
    Node node;
    FileId id;
    int64_t ctime_ns = 0;
    uint32_t scan = 0;  // the last one that saw it
    // The digest holds for as long as the stamp does, if either is true.
    bool settled = false;           // any write would move the stamp
    bool heard = false;             // any write would bring a hint
    bool open_for_writing = false;  // see Finding
    // It was open for writing when it was read, so a memory map may change it without a trace.
    bool had_writer = false;
  };
  using Records = std::map<RelPath, Record>;

  // Digests are kept in `cache_path` for the next object.
  Index(std::shared_ptr<PinnedTree> tree, Rules rules, std::string cache_path);
  Index(const Index&) = delete;
  Index& operator=(const Index&) = delete;
  ~Index();

  PinnedTree& tree() const { return *tree_; }
  const std::shared_ptr<PinnedTree>& shared_tree() const { return tree_; }
  const Records& records() const { return records_; }
  const Rules& rules() const { return rules_; }
  // From the next refresh on.
  void set_rules(Rules rules);

  // A quiet refresh is called for when this is readable (it may be -1), and at this time.
  int fd() const { return watcher_.fd(); }
  std::optional<Clock::time_point> due() const;

  // Takes the watcher's hints for the next refresh, so that a long apply does not overflow it.
  void listen();
  // ESTALE once the root is gone. After an error, nothing that was not seen counts as absent.
  Status refresh(Depth depth);
  // False while a partial refresh has left folders for the next one. They look empty meanwhile.
  bool is_whole() const { return unentered_.empty(); }
  // The next refresh reads it again.
  void doubt(const RelPath& path);
  // One path, as it is at this moment.
  Result<Record> examine(const RelPath& path);
  // For a file that was just renamed to `path`, so that it need not be read back.
  void learn(const RelPath& path, const Node& node, const Attr& attr);
  // For a file that was found in use, so that its close counts as a change.
  void note_writer(const RelPath& path);
  // The root, and a folder on each other filesystem in the tree.
  std::vector<RelPath> filesystems() const;

  // The paths whose nodes have changed. The caller removes those that it has passed on.
  std::set<RelPath>& changed() { return changed_; }
  // Files that refreshes at Depth::kCommand left for later. The caller empties it.
  std::set<RelPath>& postponed() { return postponed_; }
  // Drafts that scans have come across. The caller removes those that it has dealt with.
  std::set<RelPath>& drafts() { return drafts_; }

 private:
  // One walk from one path down.
  struct Scan {
    bool deep = false;               // into folders that look unchanged, too
    bool patient = false;            // it leaves for later the files that are being written
    bool thorough = false;           // see Depth::kThorough
    bool hurried = false;            // see Depth::kCommand
    size_t most_records = SIZE_MAX;  // from there on, it leaves new folders for later
  };

  // A look that a hint calls for.
  struct Pending {
    Clock::time_point when;
    std::optional<Clock::time_point> deadline;  // of the wait for a writer's close
  };

  // A large file that keeps changing, and that the background does not read again for now.
  struct Throttle {
    Clock::time_point until;
    bool in_place = false;  // it did more than grow
  };

  void stop_hearing(Records::iterator first, Records::iterator last);
  Status forget_moved_folders(const std::set<RelPath>& paths);
  Status scan_all(const std::set<RelPath>& paths, Scan how);
  Status scan_other_names(Scan how);
  Status scan(const RelPath& path, Scan how);
  bool can_wait(const RelPath& folder) const;
  Status descend(const RelPath& top, const Verdict& top_verdict, Scan how);
  Status enter(TreeWalk& walk, const RelPath& folder, const Scan& scan);
  // Returns whether `path` is a folder to enter.
  Result<bool> visit(const RelPath& path, const Attr& attr, const Verdict& verdict,
                     const Scan& scan);
  Status visit_file(const RelPath& path, const Attr& attr, const Scan& scan);
  Status read_file(const RelPath& path, const Attr& attr, const Node& earlier);
  Record& put_file(const RelPath& path, const Attr& attr, const Reading& reading, int64_t read_ns);
  void recheck_writer(const RelPath& path, Record& record);
  bool is_unchanged_database(const RelPath& path) const;
  bool would_delay_command(const RelPath& path, const Attr& attr) const;
  bool has_writer_now(const RelPath& path) const;
  void look_later(const RelPath& path, const Watcher::Hint& hint, Clock::time_point now);
  bool is_being_written(const RelPath& path, const Attr& attr, int64_t now_ns);
  Status note_failure(const RelPath& path, const Error& error);
  void put_unreadable(const RelPath& path, int code);
  Record& put(const RelPath& path, const Node& node);
  void sweep(const RelPath& path);
  void forget(Records::iterator record);
  Records::iterator end_of(const RelPath& folder, Records::iterator from);
  bool is_heard(const RelPath& path, const Attr& attr);
  void save_digests();

  std::shared_ptr<PinnedTree> tree_;
  Rules rules_;
  const std::string cache_path_;
  Watcher watcher_;
  const std::string boot_;
  DigestCache cache_;  // until the first scan is over
  size_t unsaved_digests_ = 0;

  Records records_;
  uint32_t scans_ = 0;
  std::set<RelPath> changed_;
  std::set<RelPath> drafts_;
  std::map<uint64_t, RelPath> other_filesystems_;  // by device: the first folder met on it

  bool must_scan_all_ = true;
  std::set<RelPath> unentered_;
  std::map<RelPath, Pending> hinted_;
  std::map<RelPath, Throttle> throttled_;
  std::set<RelPath> postponed_;
  // For databases that were read with their logs: the database_stamp() that the digest holds for.
  std::map<RelPath, Digest> database_stamps_;
  std::unordered_set<std::string> just_placed_;  // learnt since hints were last taken
  int64_t heard_until_ns_ = 0;                   // no hint from before then was lost
  std::set<RelPath> unwatched_folders_;          // polled
  Clock::time_point next_poll_;
  std::set<RelPath> unheard_;  // hard-linked, unreadable or in use: looked at again at each barrier
  std::set<FileId> linked_;    // changed files with several names, of which some may count as heard
};

}  // namespace hermitfs::sync
