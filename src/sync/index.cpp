#include "sync/index.h"

#include <algorithm>

#include "base/interrupt.h"
#include "policy/symlink_rule.h"
#include "sync/draft.h"
#include "sync/flush.h"
#include "sync/writers.h"

namespace hermitfs::sync {
namespace {

// How long after a write a file is read, unless it is closed before that.
constexpr auto kWaitForClose = 1s;
// A large file that keeps changing in place is copied anew each time, and so no faster than this.
constexpr uint64_t kBusyBytesPerSecond = 10 << 20;
// Reading one that keeps growing takes at most one part in this many of a core.
constexpr int kGrowthShare = 8;
// A command waits for this much of a file that is still open to be read, and no more.
constexpr uint64_t kMostOpenBytesForCommand = 256 << 20;
// A file this young, met in a folder that had no watch, may still be open.
constexpr std::chrono::nanoseconds kYoungFile = 200ms;
constexpr auto kLeastPollInterval = 1s;
// Polling takes at most one part in this many of a core.
constexpr int kPollShare = 20;
constexpr size_t kLeastDigestsToSave = 1000;
constexpr size_t kPathsPerPartialScan = 4096;

Stamp stamp_of(const Index::Record& record) {
  return {record.node.size, record.node.mtime_ns, record.ctime_ns};
}

uint16_t carried_mode(const Attr& attr) { return attr.mode & kCarriedModeBits; }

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
      rules_(std::move(rules)),
      cache_path_(std::move(cache_path)),
      watcher_(tree_),
      boot_(boot_of(*tree_)),
      cache_(DigestCache::load(cache_path_, boot_)) {}

Index::~Index() {
  listen();
  if (unsaved_digests_ > 0) save_digests();
}

void Index::set_rules(Rules rules) {
  rules_ = std::move(rules);
  must_scan_all_ = true;
}

std::optional<Clock::time_point> Index::due() const {
  if (must_scan_all_) return Clock::now();
  std::optional<Clock::time_point> earliest;
  if (!unwatched_folders_.empty()) earliest = next_poll_;
  for (const auto& [path, look] : hinted_)
    earliest = std::min(look.when, earliest.value_or(look.when));
  return earliest;
}

Status Index::refresh(Depth depth) {
  if (depth == Depth::kNone) return {};
  listen();
  TRY(check_not_removed(*tree_));

  const bool patient = depth == Depth::kQuiet;
  const auto start = Clock::now();
  const Scan shallow{.patient = patient,
                     .thorough = depth == Depth::kThorough,
                     .hurried = depth == Depth::kCommand};
  std::erase_if(throttled_, [&](const auto& file) { return file.second.until <= start; });
  const bool polls = !patient || start >= next_poll_;
  std::set<RelPath> subtrees;
  std::set<RelPath> paths;
  if (polls) subtrees.swap(unwatched_folders_);
  if (!patient) paths.swap(unheard_);
  if (must_scan_all_ || depth == Depth::kThorough) {
    subtrees = {RelPath()};
    unentered_.clear();
  }
  for (auto hint = hinted_.begin(); hint != hinted_.end();) {
    if (patient && hint->second.when > start)
      ++hint;
    else
      paths.insert(std::move(hinted_.extract(hint++).key()));
  }

  must_scan_all_ = true;  // if this fails, what it took is lost
  TRY(forget_moved_folders(paths));
  Scan deep = shallow;
  deep.deep = true;
  if (depth == Depth::kPartial) deep.most_records = records_.size() + kPathsPerPartialScan;
  TRY(scan_all(subtrees, deep));
  while (!is_whole() && records_.size() < deep.most_records)
    TRY(scan_all({std::move(unentered_.extract(unentered_.begin()).value())}, deep));
  if (polls && !subtrees.empty())
    next_poll_ = Clock::now() +
                 std::max<Clock::duration>(kLeastPollInterval, kPollShare * (Clock::now() - start));
  TRY(scan_all(paths, shallow));
  TRY(scan_other_names(shallow));
  must_scan_all_ = false;

  if (!is_whole()) return {};
  cache_ = {};
  if (unsaved_digests_ > std::max(kLeastDigestsToSave, records_.size() / 2)) save_digests();
  return {};
}

void Index::doubt(const RelPath& path) {
  hinted_[path] = {};
  database_stamps_.erase(path);
  if (const auto found = records_.find(path); found != records_.end()) found->second.id = {};
}

Result<Index::Record> Index::examine(const RelPath& path) {
  listen();
  hinted_.erase(path);
  if (const Status scanned = scan(path, {}); !scanned) {
    must_scan_all_ = true;
    return scanned.error();
  }
  const auto found = records_.find(path);
  return found == records_.end() ? Record() : found->second;
}

void Index::learn(const RelPath& path, const Node& node, const Attr& attr) {
  const bool heard = is_heard(path, attr);
  put(path, node) = {.node = node, .id = attr.id, .ctime_ns = attr.ctime_ns, .heard = heard};
  if (heard) just_placed_.insert(path.str());
  ++unsaved_digests_;
}

void Index::note_writer(const RelPath& path) {
  const auto found = records_.find(path);
  if (found == records_.end()) return;
  found->second.open_for_writing = true;
  unheard_.insert(path);
}

std::vector<RelPath> Index::filesystems() const {
  std::vector<RelPath> folders{RelPath()};
  for (const auto& [device, folder] : other_filesystems_) folders.push_back(folder);
  return folders;
}

void Index::listen() {
  const int64_t now_ns = wall_clock_ns();
  const auto now = Clock::now();
  const Watcher::Hints hints = watcher_.take();
  const auto placed = std::exchange(just_placed_, {});
  for (const auto& [path, hint] : hints.paths) {
    if (is_draft_name(path.name())) continue;
    if (hint.events == 1 && placed.contains(path.str())) continue;  // that rename was ours
    const auto found = records_.find(path);
    if (found != records_.end()) {
      const bool moved_folder = hint.renamed && found->second.node.is_folder();
      if (hint.written || moved_folder) found->second.id = {};
      if (moved_folder) stop_hearing(found, end_of(path, found));
    }
    look_later(path, hint, now);
    if (const std::optional<RelPath> database = database_of(path))
      look_later(*database, {.written = true}, now);
  }
  if (hints.lost) {
    stop_hearing(records_.begin(), records_.end());
    must_scan_all_ = true;
  }
  heard_until_ns_ = now_ns;
}

// Further writes do not put the look off, or a growing log would never show.
void Index::look_later(const RelPath& path, const Watcher::Hint& hint, Clock::time_point now) {
  Pending& pending = hinted_.try_emplace(path, Pending{now}).first->second;
  if (hint.written && !hint.closed) {
    if (!pending.deadline) pending.deadline = now + kWaitForClose;
    pending.when = *pending.deadline;
  } else if (hint.closed || hint.renamed) {
    pending.when = now;
  }
  if (const auto throttled = throttled_.find(path); throttled != throttled_.end())
    pending.when = std::max(pending.when, throttled->second.until);
}

void Index::stop_hearing(Records::iterator first, Records::iterator last) {
  for (; first != last; ++first) {
    Record& record = first->second;
    if (std::exchange(record.heard, false) && stamp_of(record).is_settled(heard_until_ns_))
      record.settled = true;
  }
}

// Ahead of the scans, so that a renamed tree is never in memory under both of its names.
Status Index::forget_moved_folders(const std::set<RelPath>& paths) {
  for (const RelPath& path : paths) {
    const auto found = records_.find(path);
    if (found != records_.end() && found->second.node.is_folder() &&
        tree_->stat(path).code() == ENOENT)
      TRY(scan(path, {}));
  }
  return {};
}

Status Index::scan_all(const std::set<RelPath>& paths, Scan how) {
  const RelPath* covered = nullptr;
  // A folder that moves meanwhile brings a hint, or is polled, and so is scanned again.
  const PinnedTree::Burst burst(*tree_);
  for (const RelPath& path : paths) {
    if (covered != nullptr && covered->contains(path)) continue;
    TRY(scan(path, how));
    if (how.deep) covered = &path;
  }
  return {};
}

// A file that gains a name brings no hint for its old one, and nor does a write through the new.
Status Index::scan_other_names(Scan how) {
  if (linked_.empty()) return {};
  std::set<RelPath> names;
  for (auto& [path, record] : records_) {
    if (!record.heard || !linked_.contains(record.id)) continue;
    record.id = {};
    names.insert(path);
  }
  TRY(scan_all(names, how));
  linked_.clear();
  return {};
}

Status Index::scan(const RelPath& path, Scan how) {
  if (const RelPath parent = path.parent(); !parent.is_root()) {
    const auto found = records_.find(parent);
    if (found == records_.end() || !found->second.node.is_folder()) return {};
  }
  ++scans_;
  if (path.is_root()) {
    if (!how.deep) return {};
    TRY(descend(path, {}, how));
  } else if (const Result<Attr> attr = tree_->stat(path); !attr) {
    TRY(note_failure(path, attr.error()));
  } else {
    // A file that a hint names has had its wait, unless its first write is yet to come.
    Scan first = how;
    first.patient = how.patient && attr->size == 0;
    const Verdict verdict = rules_.judge(path, Rules::type_of(attr->mode));
    if (TRY(visit(path, *attr, verdict, first)))
      TRY(descend(path, verdict, how));
    else if (attr->is_folder() && records_.at(path).node.is_folder())
      return {};
  }
  sweep(path);
  return {};
}

// Nothing that is known may seem gone, and a folder that will prove unreadable must not cross.
bool Index::can_wait(const RelPath& folder) const {
  constexpr uint16_t kEnterable = S_IRUSR | S_IXUSR;
  const auto record = records_.find(folder);
  if (record == records_.end() || (record->second.node.mode & kEnterable) != kEnterable)
    return false;
  const auto next = std::next(record);
  return next == records_.end() || !folder.contains(next->first);
}

Status Index::descend(const RelPath& top, const Verdict& top_verdict, Scan how) {
  how.deep = true;
  const PinnedTree::Burst burst(*tree_);
  TreeWalk walk(*tree_);
  std::vector<Verdict> verdicts{top_verdict};  // of the folders that the walk is in
  TRY(enter(walk, top, how));
  while (const std::optional<TreeWalk::Item> item = TRY(walk.next())) {
    const auto& [path, attr, level] = *item;
    if (is_draft_name(path.name())) {
      drafts_.insert(path);
      continue;
    }
    verdicts.resize(level + 1);
    verdicts.push_back(rules_.judge_entry(verdicts.back(), path, Rules::type_of(attr.mode)));
    if (TRY(visit(path, attr, verdicts.back(), how))) TRY(enter(walk, path, how));
  }
  return {};
}

Status Index::enter(TreeWalk& walk, const RelPath& folder, const Scan& scan) {
  TRY(InterruptScope::check());
  if (records_.size() >= scan.most_records && can_wait(folder)) {
    unentered_.insert(folder);
    return {};
  }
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
                          const Scan& scan) {
  if (!verdict.goes_up()) {
    put(path, {.kind = Kind::kLeftOut, .mode = static_cast<uint16_t>(attr.mode & S_IFMT)});
  } else if (attr.problem != 0) {
    put_unreadable(path, attr.problem);
  } else if (attr.is_folder()) {
    const Node node{.kind = Kind::kFolder, .mode = carried_mode(attr)};
    const auto known = records_.find(path);
    const bool is_new =
        known == records_.end() || known->second.node != node || known->second.id != attr.id;
    put(path, node).id = attr.id;
    if (attr.id.device != 0) other_filesystems_.try_emplace(attr.id.device, path);
    return scan.deep || is_new;
  } else if (attr.is_symlink()) {
    put(path, symlink_node(contained_target(path, attr.target, tree_->root_path()))).id = attr.id;
  } else if (!attr.is_file()) {
    put(path, {.kind = Kind::kSpecial});
  } else if (attr.size > kMaxFileSize) {
    put(path, {.kind = Kind::kTooLarge});
  } else if (is_side_file(*tree_, path)) {
    put(path, {.kind = Kind::kSideFile});
  } else {
    TRY(visit_file(path, attr, scan));
  }
  return false;
}

Status Index::visit_file(const RelPath& path, const Attr& attr, const Scan& scan) {
  const int64_t now_ns = wall_clock_ns();
  const auto found = records_.find(path);
  Record* const known = found == records_.end() ? nullptr : &found->second;
  const bool same = known != nullptr && known->node.is_file() && known->id == attr.id &&
                    stamp_of(*known) == attr.stamp();
  if (!same && attr.links > 1) linked_.insert(attr.id);
  std::optional<Digest> digest;
  // A large file is not read for every command only because a program has it open.
  const bool may_be_mapped = same && known->had_writer &&
                             (scan.thorough || attr.size < kLargeFile || !has_writer_now(path));
  if (same && !may_be_mapped && (known->settled || known->heard))
    digest = known->node.digest;
  else if (known == nullptr)
    digest = cache_.find(attr.id, attr.stamp());
  if (digest && !(has_database_size(attr.size) && has_live_side_file(*tree_, path))) {
    Record& record = put_file(path, attr, {attr.size, attr.mtime_ns, *digest}, now_ns);
    if (record.had_writer) unheard_.insert(path);
    recheck_writer(path, record);
    return {};
  }
  if (known != nullptr && known->node.is_file() && is_unchanged_database(path)) {
    known->scan = scans_;
    recheck_writer(path, *known);
    return {};
  }

  const bool waits = scan.hurried ? would_delay_command(path, attr)
                                  : scan.patient && is_being_written(path, attr, now_ns);
  if (!waits) return read_file(path, attr, known != nullptr ? known->node : Node());
  if (scan.hurried) {
    look_later(path, {}, Clock::now());
    postponed_.insert(path);
  }
  if (known != nullptr) known->scan = scans_;
  return {};
}

Status Index::read_file(const RelPath& path, const Attr& attr, const Node& earlier) {
  const int64_t now_ns = wall_clock_ns();
  const auto start = Clock::now();
  const bool was_there = earlier.is_file() || earlier.kind == Kind::kBusyDatabase;
  const Digest earlier_digest = earlier.digest;
  database_stamps_.erase(path);
  const Result<Reading> reading = read_content(*tree_, path, attr, earlier);
  if (reading.code() == kInUse) {
    recheck_writer(path, put(path, {.kind = Kind::kBusyDatabase}));
    unheard_.insert(path);
    return {};
  }
  if (!reading) return note_failure(path, reading.error());
  ++unsaved_digests_;

  Record& record = put_file(path, attr, *reading, now_ns);
  record.had_writer = reading->had_writer;
  if (record.had_writer) unheard_.insert(path);
  recheck_writer(path, record);
  if (reading->log_stamp) {
    record.id = {};
    unheard_.insert(path);
    if (Stamp{0, reading->mtime_ns, reading->mtime_ns}.is_settled(now_ns))
      database_stamps_[path] = *reading->log_stamp;
  }
  if (reading->size >= kLargeFile && was_there && reading->digest != earlier_digest &&
      (reading->is_database || has_writer_now(path))) {
    const auto seconds = static_cast<int64_t>(stored_size(attr) / kBusyBytesPerSecond);
    const Clock::duration rest =
        reading->extends ? kGrowthShare * (Clock::now() - start) : 1s * seconds;
    throttled_[path] = {start + rest, !reading->extends};
  }
  return {};
}

bool Index::is_unchanged_database(const RelPath& path) const {
  const auto known = database_stamps_.find(path);
  return known != database_stamps_.end() && known->second == database_stamp(*tree_, path);
}

bool Index::would_delay_command(const RelPath& path, const Attr& attr) const {
  const auto throttle = throttled_.find(path);
  const bool is_busy = throttle != throttled_.end() && throttle->second.in_place;
  return (is_busy || stored_size(attr) > kMostOpenBytesForCommand) && has_writer_now(path);
}

Index::Record& Index::put_file(const RelPath& path, const Attr& attr, const Reading& reading,
                               int64_t read_ns) {
  Record& record = put(path, {.kind = Kind::kFile,
                              .mode = carried_mode(attr),
                              .size = reading.size,
                              .mtime_ns = reading.mtime_ns,
                              .digest = reading.digest});
  record.id = attr.id;
  record.ctime_ns = attr.ctime_ns;
  record.settled = attr.stamp().is_settled(read_ns);
  record.heard = is_heard(path, attr);
  return record;
}

void Index::recheck_writer(const RelPath& path, Record& record) {
  if (!record.open_for_writing) return;
  record.open_for_writing = has_writer_now(path);
  (record.open_for_writing ? unheard_ : changed_).insert(path);
}

bool Index::has_writer_now(const RelPath& path) const {
  const Result<UniqueFd> file = open_regular(*tree_, path);
  return file && has_writer(file->get());
}

bool Index::is_being_written(const RelPath& path, const Attr& attr, int64_t now_ns) {
  if (hinted_.contains(path)) return true;
  if (attr.ctime_ns > now_ns || attr.ctime_ns < now_ns - kYoungFile.count()) return false;
  hinted_[path] = {Clock::now() + kYoungFile};
  return true;
}

bool Index::is_heard(const RelPath& path, const Attr& attr) {
  if (attr.links > 1) unheard_.insert(path);
  return attr.links == 1 && !unwatched_folders_.contains(path.parent());
}

Status Index::note_failure(const RelPath& path, const Error& error) {
  if (error.code == ESTALE || error.code == EINTR) return error;
  if (!has_vanished(error.code) && error.code != kRaced) put_unreadable(path, error.code);
  return {};
}

void Index::put_unreadable(const RelPath& path, int code) {
  put(path, {.kind = Kind::kUnreadable, .error = static_cast<uint8_t>(code)});
  unheard_.insert(path);
}

Index::Record& Index::put(const RelPath& path, const Node& node) {
  Record& record = records_[path];
  if (record.node != node) changed_.insert(path);
  record.node = node;
  record.scan = scans_;
  return record;
}

// Forgets what the latest scan should have seen at or below `path`, and did not.
void Index::sweep(const RelPath& path) {
  auto record = records_.lower_bound(path);
  while (record != records_.end() && path.contains(record->first)) {
    if (record->second.scan == scans_)
      ++record;
    else
      forget(record++);
  }
}

void Index::forget(Records::iterator record) {
  database_stamps_.erase(record->first);
  changed_.insert(std::move(records_.extract(record).key()));
}

Index::Records::iterator Index::end_of(const RelPath& folder, Records::iterator from) {
  return std::find_if(from, records_.end(),
                      [&](const auto& record) { return !folder.contains(record.first); });
}

void Index::save_digests() {
  DigestCache cache;
  for (const auto& [path, record] : records_) {
    const Stamp stamp = stamp_of(record);
    if (record.node.is_file() && !record.had_writer &&
        (record.settled || (record.heard && stamp.is_settled(heard_until_ns_))))
      cache.add(record.id, stamp, record.node.digest);
  }
  std::ignore = cache.save(cache_path_, boot_);  // without it, the next start only takes longer
  unsaved_digests_ = 0;
}

}  // namespace hermitfs::sync
