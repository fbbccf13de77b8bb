#include "sync/index.h"

#include <algorithm>

#include "base/interrupt.h"
#include "policy/symlink_rule.h"
#include "sync/flush.h"
#include "sync/temp_file.h"
#include "sync/writers.h"

namespace hermitfs::sync {
namespace {

constexpr auto kMinPollInterval = 1s;
// Polling takes at most one part in this many of a core.
constexpr int kPollShare = 20;
constexpr auto kIgnoreFileDebounce = 500ms;
constexpr int kMaxRuleRescans = 8;
constexpr size_t kMinDigestsToSave = 1000;
constexpr size_t kPathsPerPartialScan = 512;

uint16_t synced_mode(const Attr& attr) { return attr.mode & kSyncedModeBits; }

Node symlink_node(const std::optional<std::string>& target) {
  if (!target) return {.kind = Kind::kEscapingLink};
  return {.kind = Kind::kSymlink, .size = target->size(), .digest = Digest::of(*target)};
}

}  // namespace

Status check_not_removed(PinnedTree& tree) {
  if (TRY(tree.stat({})).links > 0) return {};
  return Error{ESTALE, "the workspace's folder was removed"};
}

Index::Index(std::shared_ptr<PinnedTree> tree, Rules rules, std::string cache_path)
    : tree_(std::move(tree)),
      rules_(rules.bound_to(tree_)),
      cache_path_(std::move(cache_path)),
      watcher_(tree_),
      boot_(boot_of(*tree_)),
      cache_(DigestCache::load(cache_path_, boot_)) {}

Index::~Index() {
  drain_watcher();
  if (unsaved_digests_ > 0 && !cache_path_.empty()) save_digests();
}

void Index::set_rules(Rules rules) {
  rules_ = rules.bound_to(tree_);
  must_scan_all_ = true;
}

DueTime Index::due() const {
  if (must_scan_all_) return Clock::now();
  const DueTime queued = earlier_of(queue_.due(), rules_due_);
  return unwatched_folders_.empty() ? queued : earlier_of(queued, next_poll_);
}

const Index::Record& Index::at(const RelPath& path) const {
  static const Record kUnknown;
  const auto found = records_.find(path);
  return found == records_.end() ? kUnknown : found->second;
}

Status Index::refresh(ScanMode scan_mode) {
  if (scan_mode == ScanMode::kNone) return {};
  drain_watcher();
  TRY(check_not_removed(*tree_));
  rules_.look_again();

  const bool background = scan_mode == ScanMode::kBackground;
  const auto start = Clock::now();
  const bool polls = !background || start >= next_poll_;
  std::set<RelPath> subtrees;
  if (polls) subtrees.swap(unwatched_folders_);
  std::set<RelPath> paths = queue_.take(start, !background);
  if (!background) paths.merge(std::exchange(recheck_, {}));
  if (must_scan_all_ || scan_mode == ScanMode::kFull) {
    subtrees = {RelPath()};
    unentered_.clear();
  }

  must_scan_all_ = true;  // so that an error below loses none of these paths
  TRY(forget_moved_folders(paths));
  Scan deep{scan_mode, true};
  if (scan_mode == ScanMode::kPartial) deep.max_records = records_.size() + kPathsPerPartialScan;
  TRY(scan_all(subtrees, deep));
  while (!is_whole() && records_.size() < deep.max_records)
    TRY(scan_all({std::move(unentered_.extract(unentered_.begin()).value())}, deep));
  if (polls && !subtrees.empty())
    next_poll_ = Clock::now() +
                 std::max<Clock::duration>(kMinPollInterval, kPollShare * (Clock::now() - start));
  TRY(scan_all(paths, {scan_mode}));
  TRY(scan_other_names({scan_mode}));
  if (!background || rules_due_ <= start) rules_due_.reset();
  TRY(follow_rules(scan_mode));
  must_scan_all_ = false;

  if (!is_whole()) return {};
  cache_ = {};
  if (unsaved_digests_ > std::max(kMinDigestsToSave, records_.size() / 2)) save_digests();
  return {};
}

// It runs after the scans, so that a line that was written before a file applies to that file.
Status Index::follow_rules(ScanMode scan_mode) {
  for (int rescans = 0; !judged_folders_.empty() && !is_examined_; ++rescans) {
    rules_.look_again();
    std::set<RelPath> changed;
    for (const RelPath& folder : std::exchange(judged_folders_, {})) {
      const auto known = fingerprints_.find(folder);
      if ((folder.is_root() || at(folder).node.is_folder()) && !unentered_.contains(folder) &&
          rules_.fingerprint(folder) != (known == fingerprints_.end() ? Digest() : known->second))
        changed.insert(folder);
    }
    if (changed.empty()) break;
    const bool keeps_changing = rescans == kMaxRuleRescans;
    if (scan_mode == ScanMode::kBackground || keeps_changing)
      rules_due_ = Clock::now() + kIgnoreFileDebounce;
    const bool must_scan_all = std::exchange(must_scan_all_, true);  // in case of an error
    TRY(scan_all(changed, {scan_mode, true}));
    must_scan_all_ = must_scan_all;
    if (keeps_changing) break;
  }
  return {};
}

void Index::note_judged(RelPath folder) {
  while (judged_folders_.insert(folder).second) folder = folder.parent();
}

void Index::invalidate(const RelPath& path) {
  queue_.add_at(path, {});
  database_stamps_.erase(path);
  if (const auto found = records_.find(path); found != records_.end()) found->second.id = {};
}

Verdict Index::judge(const RelPath& path, const Attr& attr) const {
  return is_examined_ ? Verdict() : rules_.judge(path, Rules::type_of(attr.mode));
}

Result<Index::Record> Index::examine(const RelPath& path) {
  is_examined_ = true;
  const RelPath folder = path.parent();
  if (!folder.is_root() && !records_.contains(folder)) TRY(examine(folder));
  return rescan(path);
}

Result<Index::Record> Index::rescan(const RelPath& path) {
  drain_watcher();
  queue_.remove(path);
  if (const Status scanned = scan_path(path, {}); !scanned) {
    must_scan_all_ = true;
    return scanned.error();
  }
  return at(path);
}

void Index::put_written(const RelPath& path, const Node& node, const Attr& attr) {
  const bool watched = is_watched(path, attr);
  put(path, node) = {.node = node, .id = attr.id, .ctime_ns = attr.ctime_ns, .watched = watched};
  if (watched) just_written_.insert(path.str());
  if (steers_rules(path.name())) note_judged(path.parent());
  ++unsaved_digests_;
}

void Index::put_published(Records records) {
  unsaved_digests_ += records.size();
  records_.merge(records);
}

std::vector<RelPath> Index::filesystems() const {
  std::vector<RelPath> folders{RelPath()};
  for (const auto& [device, folder] : other_filesystems_) folders.push_back(folder);
  return folders;
}

void Index::drain_watcher() {
  const int64_t now_ns = wall_clock_ns();
  const auto now = Clock::now();
  const Watcher::Hints hints = watcher_.take();
  const auto written = std::exchange(just_written_, {});
  for (const auto& [path, hint] : hints.paths) {
    if (is_temp_name(path.name())) continue;
    if (hint.events == 1 && written.contains(path.str())) continue;  // that rename was ours
    const auto found = records_.find(path);
    if (found != records_.end()) {
      const bool moved_folder = hint.renamed && found->second.node.is_folder();
      if (hint.written || moved_folder) found->second.id = {};
      if (moved_folder) mark_unwatched(path);
    }
    queue_.add(path, hint, now);
    if (const std::optional<RelPath> database = database_of(path))
      queue_.add(*database, {.written = true}, now);
  }
  if (hints.lost) {
    mark_unwatched({});
    must_scan_all_ = true;
  }
  watched_until_ns_ = now_ns;
}

void Index::mark_unwatched(const RelPath& folder) {
  for (auto next = records_.lower_bound(folder);
       next != records_.end() && folder.contains(next->first); ++next) {
    Record& record = next->second;
    if (std::exchange(record.watched, false) && record.stamp().is_settled(watched_until_ns_))
      record.settled = true;
  }
}

// Runs ahead of the scans, so that a renamed tree is never in memory under both of its names.
Status Index::forget_moved_folders(const std::set<RelPath>& paths) {
  for (const RelPath& path : paths)
    if (at(path).node.is_folder() && tree_->stat(path).code() == ENOENT) TRY(scan_path(path, {}));
  return {};
}

Status Index::scan_all(const std::set<RelPath>& paths, Scan how) {
  const RelPath* covered = nullptr;
  // A folder that moves meanwhile brings a hint, or is polled, and so is scanned again.
  const PinnedTree::Burst burst(*tree_);
  for (const RelPath& path : paths) {
    if (covered != nullptr && covered->contains(path)) continue;
    TRY(scan_path(path, how));
    if (how.deep) covered = &path;
  }
  return {};
}

// A new hard link gives no hint for the file's old name, and neither does a write through it.
Status Index::scan_other_names(Scan how) {
  if (linked_.empty()) return {};
  std::set<RelPath> names;
  for (auto& [path, record] : records_) {
    if (!record.watched || !linked_.contains(record.id)) continue;
    record.id = {};
    names.insert(path);
  }
  TRY(scan_all(names, how));
  linked_.clear();
  return {};
}

Status Index::scan_path(const RelPath& path, Scan how) {
  if (const RelPath parent = path.parent(); !parent.is_root() && !at(parent).node.is_folder())
    return {};
  ++scans_;
  note_judged(path.parent());
  if (path.is_root()) {
    if (!how.deep) return {};
    TRY(descend(path, how));
  } else if (const Result<Attr> attr = tree_->stat(path); !attr) {
    TRY(note_failure(path, attr.error()));
  } else {
    // A queued file has already waited for its writer, unless its first write is yet to come.
    Scan first = how;
    if (how.scan_mode == ScanMode::kBackground && attr->size > 0)
      first.scan_mode = ScanMode::kBarrier;
    const Verdict verdict = judge(path, *attr);
    if (TRY(visit(path, *attr, verdict, first)) && !is_examined_)
      TRY(descend(path, how));
    else if (attr->is_folder() && records_.at(path).node.is_folder())
      return {};
  }
  sweep(path);
  return {};
}

// Whether a partial scan may leave `folder` for later. Not if it has indexed entries, which would
// seem deleted, nor if it will prove unreadable, since it would be synced as an empty folder.
bool Index::may_defer(const RelPath& folder) const {
  constexpr uint16_t kEnterable = S_IRUSR | S_IXUSR;
  const auto record = records_.find(folder);
  if (record == records_.end() || (record->second.node.mode & kEnterable) != kEnterable)
    return false;
  const auto next = std::next(record);
  return next == records_.end() || !folder.contains(next->first);
}

Status Index::descend(const RelPath& top, Scan how) {
  how.deep = true;
  const PinnedTree::Burst burst(*tree_);
  TreeWalk walk(*tree_);
  TRY(enter(walk, top, how));
  while (const std::optional<TreeWalk::Item> item = TRY(walk.next())) {
    const auto& [path, attr, level] = *item;
    if (is_temp_name(path.name())) {
      temp_files_.insert(path);
      continue;
    }
    const Verdict verdict = judge(path, attr);
    if (TRY(visit(path, attr, verdict, how))) TRY(enter(walk, path, how));
  }
  return {};
}

Status Index::enter(TreeWalk& walk, const RelPath& folder, const Scan& how) {
  TRY(InterruptScope::check());
  if (records_.size() >= how.max_records && may_defer(folder)) {
    unentered_.insert(folder);
    return {};
  }
  if (const Digest fingerprint = rules_.fingerprint(folder); fingerprint == Digest())
    fingerprints_.erase(folder);
  else
    fingerprints_[folder] = fingerprint;
  note_judged(folder);
  if (watcher_.watch(folder))
    unwatched_folders_.erase(folder);
  else
    unwatched_folders_.insert(folder);
  const Status listed = walk.enter(folder);
  if (listed || folder.is_root()) return listed;
  if (listed.code() == ENAMETOOLONG) walk.leave();
  unwatched_folders_.erase(folder);
  records_.at(folder).scan = 0;
  return note_failure(folder, listed.error());
}

Result<bool> Index::visit(const RelPath& path, const Attr& attr, const Verdict& verdict,
                          const Scan& how) {
  if (!verdict.goes_up()) {
    put(path, {.kind = Kind::kLeftOut,
               .error = static_cast<uint8_t>(verdict.reason),
               .mode = static_cast<uint16_t>(attr.mode & S_IFMT)});
  } else if (attr.problem != 0) {
    put_unreadable(path, attr.problem);
  } else if (attr.is_folder()) {
    const Node node{.kind = Kind::kFolder, .mode = synced_mode(attr)};
    const Record& known = at(path);
    const bool is_new = known.node != node || known.id != attr.id;
    put(path, node).id = attr.id;
    if (attr.id.device != 0) other_filesystems_.try_emplace(attr.id.device, path);
    return how.deep || is_new;
  } else if (attr.is_symlink()) {
    put(path, symlink_node(contained_target(path, attr.target, tree_->root_path()))).id = attr.id;
  } else if (!attr.is_file()) {
    put(path, {.kind = Kind::kSpecial});
  } else if (attr.size > kMaxFileSize) {
    put(path, {.kind = Kind::kTooLarge});
  } else if (is_side_file(*tree_, path)) {
    put(path, {.kind = Kind::kSideFile});
  } else {
    TRY(visit_file(path, attr, how));
  }
  return false;
}

Status Index::visit_file(const RelPath& path, const Attr& attr, const Scan& how) {
  const int64_t now_ns = wall_clock_ns();
  const auto found = records_.find(path);
  Record* const known = found == records_.end() ? nullptr : &found->second;
  const bool same = known != nullptr && known->node.is_file() && known->id == attr.id &&
                    known->stamp() == attr.stamp();
  if (!same && attr.links > 1) linked_.insert(attr.id);
  std::optional<Digest> digest;
  // An open file may change through a memory map. A large one is too slow to rehash each time.
  const bool may_be_mapped =
      same && known->had_writer &&
      (how.scan_mode == ScanMode::kFull || attr.size < kLargeFile || !has_writer(*tree_, path));
  if (same && !may_be_mapped && (known->settled || known->watched))
    digest = known->node.digest;
  else if (known == nullptr)
    digest = cache_.find(attr.id, attr.stamp());
  if (digest && !(has_database_size(attr.size) && has_live_side_file(*tree_, path))) {
    recheck_writer(path, put_file(path, attr, {attr.size, attr.mtime_ns, *digest}, now_ns));
    return {};
  }
  if (known != nullptr && known->node.is_file() && is_unchanged_database(path)) {
    known->scan = scans_;
    recheck_writer(path, *known);
    return {};
  }

  if (!postpone_for_writer(path, attr, how.scan_mode))
    return hash_and_put(path, attr, known != nullptr ? known->node : Node());
  if (known != nullptr) known->scan = scans_;
  return {};
}

Status Index::hash_and_put(const RelPath& path, const Attr& attr, const Node& earlier) {
  const int64_t now_ns = wall_clock_ns();
  const auto start = Clock::now();
  const bool was_there = earlier.is_file() || earlier.kind == Kind::kBusyDatabase;
  const Digest earlier_digest = earlier.digest;
  database_stamps_.erase(path);
  Result<HashResult> hashed = hash_file(*tree_, path, attr, earlier);
  if (hashed.code() == kInUse) {
    recheck_writer(path, put(path, {.kind = Kind::kBusyDatabase}));
    recheck_.insert(path);
    return {};
  }
  if (!hashed) return note_failure(path, hashed.error());
  ++unsaved_digests_;

  if (take_bytes_ && hashed->bytes) take_bytes_(hashed->digest, std::move(*hashed->bytes));
  Record& record = put_file(path, attr, *hashed, now_ns);
  record.had_writer = hashed->had_writer;
  recheck_writer(path, record);
  if (hashed->log_stamp) {
    record.id = {};
    recheck_.insert(path);
    if (Stamp{0, hashed->mtime_ns, hashed->mtime_ns}.is_settled(now_ns))
      database_stamps_[path] = *hashed->log_stamp;
  }
  if (hashed->size >= kLargeFile && was_there && hashed->digest != earlier_digest)
    throttle_if_busy(path, attr, *hashed, start);
  return {};
}

bool Index::is_unchanged_database(const RelPath& path) const {
  const auto known = database_stamps_.find(path);
  return known != database_stamps_.end() && known->second == database_stamp(*tree_, path);
}

Index::Record& Index::put_file(const RelPath& path, const Attr& attr, const HashResult& hashed,
                               int64_t read_ns) {
  Record& record = put(path, {.kind = Kind::kFile,
                              .mode = synced_mode(attr),
                              .size = hashed.size,
                              .mtime_ns = hashed.mtime_ns,
                              .digest = hashed.digest});
  record.id = attr.id;
  record.ctime_ns = attr.ctime_ns;
  record.settled = attr.stamp().is_settled(read_ns);
  record.watched = is_watched(path, attr);
  return record;
}

bool Index::is_watched(const RelPath& path, const Attr& attr) {
  if (attr.links > 1) recheck_.insert(path);
  return attr.links == 1 && !is_examined_ && !unwatched_folders_.contains(path.parent());
}

Status Index::note_failure(const RelPath& path, const Error& error) {
  if (error.code == ESTALE || error.code == EINTR) return error;
  if (!has_vanished(error.code) && error.code != kRaced) put_unreadable(path, error.code);
  return {};
}

void Index::put_unreadable(const RelPath& path, int code) {
  put(path, {.kind = Kind::kUnreadable, .error = static_cast<uint8_t>(code)});
  recheck_.insert(path);
}

Index::Record& Index::put(const RelPath& path, const Node& node) {
  Record& record = records_[path];
  if (record.node != node) changed_.insert(changed_.end(), path);  // scans go in order
  record.node = node;
  record.scan = scans_;
  return record;
}

// Forgets what the latest scan should have seen at or below `path`, and did not.
void Index::sweep(const RelPath& path) {
  for (auto next = records_.lower_bound(path);
       next != records_.end() && path.contains(next->first);) {
    const auto record = next++;
    if (record->second.scan == scans_) continue;
    database_stamps_.erase(record->first);
    fingerprints_.erase(record->first);
    changed_.insert(std::move(records_.extract(record).key()));
  }
}

void Index::save_digests() {
  DigestCache cache;
  for (const auto& [path, record] : records_) {
    const Stamp stamp = record.stamp();
    if (record.node.is_file() && !record.had_writer &&
        (record.settled || (record.watched && stamp.is_settled(watched_until_ns_))))
      cache.add(record.id, stamp, record.node.digest);
  }
  std::ignore = cache.save(cache_path_, boot_);  // without it, the next start only takes longer
  unsaved_digests_ = 0;
}

}  // namespace hermitfs::sync
