#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_set>
#include <vector>

#include "base/clock.h"
#include "sync/digest_cache.h"
#include "sync/side.h"
#include "tree/pinned_tree.h"
#include "tree/rules.h"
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
    bool settled = false;  // any write would move the stamp
    bool heard = false;    // any write would bring a hint
  };
  using Records = std::map<RelPath, Record>;

  // Digests are kept in `cache_path` for the next object.
  Index(std::shared_ptr<PinnedTree> tree, Rules rules, std::string cache_path);
  Index(const Index&) = delete;
  Index& operator=(const Index&) = delete;
  ~Index();

  PinnedTree& tree() const { return *tree_; }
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

  // The paths whose nodes have changed. The caller removes those that it has passed on.
  std::set<RelPath>& changed() { return changed_; }
  // Drafts that scans have come across.
  std::set<RelPath> take_drafts() { return std::exchange(drafts_, {}); }

 private:
  // One walk from one path down.
  struct Scan {
    bool deep = false;               // into folders that look unchanged, too
    bool patient = false;            // it leaves for later the files that are being written
    size_t most_records = SIZE_MAX;  // from there on, it leaves new folders for later
    std::vector<std::pair<RelPath, Verdict>> folders;  // yet to be listed
  };

  void stop_hearing(Records::iterator first, Records::iterator last);
  Status forget_moved_folders(const std::set<RelPath>& paths);
  Status scan_all(const std::set<RelPath>& paths, Scan how);
  Status scan_other_names(Scan how);
  Status scan(const RelPath& path, Scan how);
  bool can_wait(const RelPath& folder) const;
  Status list(const RelPath& folder, const Verdict& verdict, Scan& scan);
  Status visit(const RelPath& path, const Attr& attr, const Verdict& verdict, Scan& scan);
  Status visit_file(const RelPath& path, const Attr& attr, bool patient);
  bool is_being_written(const RelPath& path, const Attr& attr, int64_t now_ns);
  Status note_failure(const RelPath& path, const Error& error);
  Record& put(const RelPath& path, const Node& node);
  void sweep(const RelPath& path);
  Records::iterator end_of(const RelPath& folder, Records::iterator from);
  bool is_heard(const RelPath& path, const Attr& attr);
  void save_digests();

  std::shared_ptr<PinnedTree> tree_;
  Rules rules_;
  const std::string cache_path_;
  Watcher watcher_;
  DigestCache cache_;  // until the first scan is over
  size_t unsaved_digests_ = 0;

  Records records_;
  uint32_t scans_ = 0;
  std::set<RelPath> changed_;
  std::set<RelPath> drafts_;

  bool must_scan_all_ = true;
  std::set<RelPath> unentered_;
  std::map<RelPath, Clock::time_point> hinted_;  // with when to look
  std::unordered_set<std::string> just_placed_;  // learnt since hints were last taken
  int64_t heard_until_ns_ = 0;                   // no hint from before then was lost
  std::set<RelPath> unwatched_folders_;          // polled
  Clock::time_point next_poll_;
  std::set<RelPath> unheard_;  // hard-linked or unreadable: looked at again at each barrier
  std::set<FileId> linked_;    // changed files with several names, of which some may count as heard
};

}  // namespace hermitfs::sync
