#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_set>
#include <vector>

#include "policy/rules.h"
#include "sync/content.h"
#include "sync/digest_cache.h"
#include "sync/rescan_queue.h"
#include "tree/pinned_tree.h"
#include "tree/tree_walk.h"

namespace hermitfs::sync {

// Fails with ESTALE if the root is gone, also where a bind mount still shows it as an empty folder.
Status check_not_removed(PinnedTree& tree);

// What one tree holds, kept current by scans whose cost follows the changes. A path is indexed only
// if its folder is. One thread at a time may use an object.
class Index {
 public:
  struct Record {
    Node node;
    FileId id;
    int64_t ctime_ns = 0;
    uint32_t scan = 0;  // the number of the last scan that saw it
    // If either of these is true, the digest is valid for as long as the stamp is unchanged.
    bool settled = false;           // any write would move the stamp
    bool watched = false;           // any write would bring a hint
    bool open_for_writing = false;  // see Update
    // It was open for writing when it was read, so a memory map may change it without a trace.
    bool had_writer = false;

    Stamp stamp() const { return {node.size, node.mtime_ns, ctime_ns}; }
  };
  using Records = std::map<RelPath, Record>;

  // Digests are kept in `cache_path` for the next object, unless that is empty.
  Index(std::shared_ptr<PinnedTree> tree, Rules rules, std::string cache_path);
  ~Index();

  PinnedTree& tree() const { return *tree_; }
  const std::shared_ptr<PinnedTree>& shared_tree() const { return tree_; }
  const Records& records() const { return records_; }
  // An empty one for a path that is unknown.
  const Record& at(const RelPath& path) const;
  // From the next refresh on.
  void set_rules(Rules rules);

  // A background refresh is due when fd() is readable (it may be -1), and at due().
  int fd() const { return watcher_.fd(); }
  DueTime due() const;
  // How many folders have no watch. Every barrier scans those.
  size_t unwatched() const { return unwatched_folders_.size(); }

  // Queues the watcher's hints for the next refresh, so that inotify's queue does not overflow.
  void drain_watcher();
  // ESTALE once the root is gone. After an error, nothing that was not seen counts as absent.
  Status refresh(ScanMode scan_mode);
  // False while a partial refresh has left folders for the next one. They look empty meanwhile.
  bool is_whole() const { return unentered_.empty(); }
  // The first of those folders, up to which the records are complete; null if there is none.
  const RelPath* first_unentered() const { return is_whole() ? nullptr : &*unentered_.begin(); }
  // `take` gets the bytes of each small file that a scan hashes from now on. It may be null.
  using TakeBytes = std::function<void(const Digest&, std::string bytes)>;
  void on_hashed(TakeBytes take) { take_bytes_ = std::move(take); }
  // Scans again the folders whose .gitignore or markers have changed. A refresh does so too.
  Status follow_rules(ScanMode scan_mode);
  // True for a moment after a background refresh has found such a change. An editor that saves a
  // .gitignore leaves it empty or missing at first, so changed() must not be passed on meanwhile.
  bool awaits_rules() const { return rules_due_.has_value(); }
  // Makes the next refresh rehash the file, whatever its stamp says.
  void invalidate(const RelPath& path);
  // In place of refresh(), for an index that is to hold only some paths: scans this one and the
  // folders above it, and enters none of them. The rules then leave nothing out.
  Result<Record> examine(const RelPath& path);
  // Scans one path now.
  Result<Record> rescan(const RelPath& path);
  // Records a file that sync has just written, so that it need not be read back.
  void put_written(const RelPath& path, const Node& node, const Attr& attr);
  // Likewise for files and folders that have just been moved in from a stage, where nothing else
  // could write them. The next full refresh reports only those that have changed since.
  void put_published(Records records);
  // Records that a change found the file in use, so that closing it is reported.
  void note_writer(const RelPath& path);
  // The root, and a folder on each other filesystem in the tree.
  std::vector<RelPath> filesystems() const;

  // The paths whose nodes have changed. The caller removes those that it has passed on.
  std::set<RelPath>& changed() { return changed_; }
  // Files that refreshes at ScanMode::kCommand left for later. The caller empties it.
  std::set<RelPath>& postponed() { return postponed_; }
  // Temporary files that scans have found. The caller removes those that it has dealt with.
  std::set<RelPath>& temp_files() { return temp_files_; }

 private:
  // The options of a scan from one path down.
  struct Scan {
    ScanMode scan_mode = ScanMode::kBarrier;
    bool deep = false;              // it enters folders that look unchanged, too
    size_t max_records = SIZE_MAX;  // past this size of the index, it leaves new folders for later
  };

  void mark_unwatched(const RelPath& folder);
  Status forget_moved_folders(const std::set<RelPath>& paths);
  Status scan_all(const std::set<RelPath>& paths, Scan how);
  Status scan_other_names(Scan how);
  Status scan_path(const RelPath& path, Scan how);
  bool may_defer(const RelPath& folder) const;
  Status descend(const RelPath& top, Scan how);
  Verdict judge(const RelPath& path, const Attr& attr) const;
  void note_judged(RelPath folder);
  Status enter(TreeWalk& walk, const RelPath& folder, const Scan& how);
  // Returns whether `path` is a folder to enter.
  Result<bool> visit(const RelPath& path, const Attr& attr, const Verdict& verdict,
                     const Scan& how);
  Status visit_file(const RelPath& path, const Attr& attr, const Scan& how);
  Status hash_and_put(const RelPath& path, const Attr& attr, const Node& earlier);
  Record& put_file(const RelPath& path, const Attr& attr, const HashResult& hashed,
                   int64_t read_ns);
  bool is_unchanged_database(const RelPath& path) const;
  Status note_failure(const RelPath& path, const Error& error);
  void put_unreadable(const RelPath& path, int code);
  Record& put(const RelPath& path, const Node& node);
  void sweep(const RelPath& path);
  bool is_watched(const RelPath& path, const Attr& attr);
  void save_digests();

  // In index_writers.cpp.
  // Has each barrier scan a file that is or was open for writing, and reports its close.
  void recheck_writer(const RelPath& path, Record& record);
  // Whether a changed file is left for a later scan, for which it is then queued.
  bool postpone_for_writer(const RelPath& path, const Attr& attr, ScanMode scan_mode);
  // For a large file that has changed: limits how often the background hashes it again.
  void throttle_if_busy(const RelPath& path, const Attr& attr, const HashResult& hashed,
                        Clock::time_point hashed_from);

  std::shared_ptr<PinnedTree> tree_;
  Rules rules_;
  const std::string cache_path_;
  Watcher watcher_;
  const std::string boot_;
  DigestCache cache_;  // until the first scan is over
  size_t unsaved_digests_ = 0;
  TakeBytes take_bytes_;

  Records records_;
  uint32_t scans_ = 0;
  std::set<RelPath> changed_;
  std::set<RelPath> temp_files_;
  std::map<uint64_t, RelPath> other_filesystems_;  // by device: the first folder met on it

  // Rules::fingerprint() of each folder as it was when the folder was entered, unless that is zero.
  std::map<RelPath, Digest> fingerprints_;
  std::set<RelPath> judged_folders_;  // whose fingerprints have been relied on since their check
  DueTime rules_due_;

  bool is_examined_ = false;  // see examine()
  bool must_scan_all_ = true;
  std::set<RelPath> unentered_;
  RescanQueue queue_;
  std::set<RelPath> postponed_;
  // For databases that were read with their logs: the database_stamp() that the digest holds for.
  std::map<RelPath, Digest> database_stamps_;
  std::unordered_set<std::string> just_written_;  // written by sync since the watcher was drained
  int64_t watched_until_ns_ = 0;                  // no hint from before then was lost
  std::set<RelPath> unwatched_folders_;           // polled
  Clock::time_point next_poll_;
  std::set<RelPath> recheck_;  // hard-linked, unreadable or in use: scanned at each barrier
  std::set<FileId> linked_;    // changed files with several names, some maybe marked as watched
};

}  // namespace hermitfs::sync
