#include "history/remote_recorder.h"

#include <algorithm>

#include "history/intents.h"
#include "history/mirror_recorder.h"
#include "history/written_versions.h"

namespace hermitfs::history {
namespace {

using Knowledge = HistorySettings::Knowledge;

// As for a mirror, about two million paths.
constexpr uint64_t kSnapshotLimit = uint64_t{768} << 20;
constexpr size_t kMaxSnapshotInlineBytes = 1 << 20;
// A tree that takes a tenth of a second to scan, with this cost for each path beside its bytes.
constexpr uint64_t kLargeTreeBytes = 160 << 20;
constexpr uint64_t kScannedPathCost = 16 << 10;

}  // namespace

bool RemoteRecorder::mark(Mark mark) {
  return queue(std::move(mark), sync::ScanMode::kCommand, false);
}

// A command never starts before the work of an earlier one, or of the mount, is safe. In a large
// tree it does not wait long for what else may have changed.
bool RemoteRecorder::queue(Mark mark, sync::ScanMode scan_mode, bool awaited) {
  const Lock lock(mutex_);
  const bool exact = options_.workspace &&
                     (mark.kind == Mark::Kind::kCommandEnd || !writes_.empty() || !has_large_tree_);
  const bool is_sent = static_cast<bool>(peer_.snapshot({++last_mark_, scan_mode, awaited, exact}));
  marks_.push_back({std::move(mark), last_mark_, std::exchange(writes_, {}), is_sent,
                    std::make_shared<WrittenFiles>(write_log_.take())});
  return is_sent;
}

void RemoteRecorder::before_call(const RelPath& path) {
  const Lock lock(mutex_);
  write_log_.before_call(path);
}

void RemoteRecorder::after_call(const WriteCall& call) {
  std::optional<Attr> attr;
  if (WriteLog::needs_attr(call))
    if (Result<Attr> found = call.file->stat()) attr = std::move(*found);
  const Lock lock(mutex_);
  write_log_.after_call(call, attr);
}

void RemoteRecorder::on_close(const File& file) {
  const Lock lock(mutex_);
  write_log_.on_close(file);
}

void RemoteRecorder::note_write(const RelPath& path, bool below) {
  const Lock lock(mutex_);
  writes_.add(path, below);
}

bool RemoteRecorder::has_writes() const {
  const Lock lock(mutex_);
  return !writes_.empty();
}

bool RemoteRecorder::has_marks() const {
  const Lock lock(mutex_);
  return !marks_.empty();
}

bool RemoteRecorder::has_unrecorded_command() const {
  const Lock lock(mutex_);
  return std::ranges::any_of(
      marks_, [](const Queued& queued) { return queued.mark.kind == Mark::Kind::kCommandEnd; });
}

bool RemoteRecorder::is_behind() const {
  const Lock lock(mutex_);
  return !marks_.empty() || !writes_.empty() || peer_.is_dirty();
}

void RemoteRecorder::fetch_later(Nodes versions) {
  const Lock lock(mutex_);
  wanted_.merge(versions);
}

Status RemoteRecorder::ending_session(Status status) {
  progress_ = nullptr;
  if (!status) peer_.close();
  return status;
}

Status RemoteRecorder::advance(const Rules& rules, const sync::OnProgress& progress) {
  progress_ = progress;
  return ending_session([&]() -> Status {
    if (peer_.is_open() && rules_) TRY(read_reports());
    if (!peer_.is_open() || !rules_ || rules_->source() != rules.source()) TRY(open(rules));
    while (ignores_.hides_tracked()) TRY(open(rules));
    rules_ = rules;
    Lock lock(mutex_);
    const Nodes wanted = std::exchange(wanted_, {});
    lock.unlock();
    const Status fetched = fetch(history_, peer_, wanted, Need::kCopy);
    return lacks_room(fetched.code()) ? Status() : fetched;
  }());
}

Status RemoteRecorder::catch_up(const Rules& rules, sync::ScanMode scan_mode,
                                const sync::OnProgress& progress) {
  constexpr int kMaxAttempts = 20;
  Status recorded;
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    recorded = advance(rules, progress);
    if (recorded) {
      progress_ = progress;
      const bool is_sent = queue({}, scan_mode, true);
      recorded = ending_session(is_sent ? read_reports() : os_error("snapshot", ECONNRESET));
    }
    if (recorded && ignores_.hides_tracked()) recorded = os_error("snapshot", ECONNRESET);
    if (recorded.code() != ECONNRESET) break;
  }
  return recorded;
}

Status RemoteRecorder::record_ignored(const Rules& rules, const sync::OnProgress& progress) {
  const std::vector<RelPath> paths = TRY(ignores_.once_recorded(rules));
  if (paths.empty()) return {};
  const Rules wider = TRY(rules.allowing(paths));
  TRY(catch_up(wider, sync::ScanMode::kBarrier, progress));
  return catch_up(rules, sync::ScanMode::kBarrier, progress);
}

Status RemoteRecorder::open(const Rules& rules) {
  TRY(peer_.connect());
  updates_.clear();
  received_ = 0;
  Paths& paths = history_.paths();
  const Knowledge knowledge = TRY(history_.settings()).knowledge;
  if (knowledge == Knowledge::kNothing) TRY(paths.clear());
  is_listing_ = knowledge != Knowledge::kAll;
  sync::BucketSums assumed = sync::BucketSums::sized_for(TRY(paths.count()));
  uint64_t scan_cost = 0;
  TRY(paths.for_each({}, [&](const RelPath& path, const PathRecord& record) -> Result<bool> {
    scan_cost += kScannedPathCost + record.reported().size;
    assumed.add(path, record.reported());
    TRY(ignores_.note(rules, path, record.reported()));
    return true;
  }));
  has_large_tree_ = scan_cost > kLargeTreeBytes;
  is_reopened_ = true;
  uint64_t lost_marks = 0;
  {
    const Lock lock(mutex_);
    lost_marks = last_mark_;
  }
  const sync::Peer::Opening opening = TRY(peer_.open(ignores_.rules_for_agent(rules), assumed));
  rules_ = rules;
  clock_skew_.measure(opening.min_skew_ns, opening.max_skew_ns);
  // The agent lists the buckets that differ, so what it does not name in those is gone.
  if (opening.actual.sums != assumed.sums)
    TRY(paths.for_each({}, [&](const RelPath& path, const PathRecord& record) {
      if (!record.reported().absent() && assumed.differs_at(path, opening.actual))
        updates_[path] = {};
      return true;
    }));
  TRY(read_reports());
  if (ignores_.hides_tracked()) return {};
  if (is_listing_) TRY(record_listing());
  TRY(record_interrupted());

  // A command that is still running brings a snapshot with its end, which serves for its start too.
  Lock lock(mutex_);
  const bool is_served =
      !marks_.empty() && (marks_.back().mark.kind == Mark::Kind::kCommandStart ||
                          (marks_.back().is_sent && marks_.back().number > lost_marks));
  const bool is_needed = !marks_.empty() || !updates_.empty();
  lock.unlock();
  if (is_needed && !is_served && queue({}, sync::ScanMode::kCommand, true)) TRY(read_reports());
  const auto unkept = fetch_pending(progress_);
  return unkept ? Status() : unkept.error();
}

Status RemoteRecorder::read_reports() {
  while (std::optional<sync::Report> report = TRY(peer_.next_report())) {
    if (!report->outcomes.empty()) return sync::unasked_outcome();
    TRY(take(std::move(*report)));
  }
  return {};
}

Status RemoteRecorder::take(sync::Report report) {
  uint64_t memory = 0;
  for (sync::Update& update : report.updates) {
    memory += sync::SyncState::memory_of(update.path);
    TRY(ignores_.note(*rules_, update.path, update.node));
    updates_[update.path] = screened(*rules_, update.path, update.node);
    has_kept_bytes_ |= has_bytes(update.node) && !update.content;
    if (update.content && (inline_bytes_ += update.content->size()) <= kMaxSnapshotInlineBytes)
      inline_contents_.try_emplace(Digest::of(*update.content), std::move(*update.content));
  }
  received_ += report.more ? std::max(memory, sync::kMinReportMemory) : memory;
  if (received_ > kSnapshotLimit) return sync::listing_too_long();
  if (report.snapshot == 0 || ignores_.hides_tracked()) return {};
  if (is_listing_) TRY(record_listing());
  TRY(record_interrupted());
  return record_snapshot(report.snapshot, report.is_late);
}

Status RemoteRecorder::record_interrupted() {
  return std::exchange(is_reopened_, false) ? record_intended(history_, updates_, resumed_)
                                            : Status();
}

Status RemoteRecorder::resume(const OpenStep& step) {
  resumed_ = &step;
  Status resumed = catch_up(Rules(*rules_), sync::ScanMode::kBarrier, nullptr);
  resumed_ = nullptr;
  return resumed;
}

// What the workspace has already is neither fetched nor pending.
Status RemoteRecorder::record_listing() {
  Paths& paths = history_.paths();
  const std::optional<PlaceRecord> place = TRY(history_.workspace());
  Nodes agreed;
  if (options_.workspace && place) {
    sync::Index index(options_.workspace, Rules(), "");
    for (const auto& [path, node] : updates_)
      if (node.is_syncable() && TRY(index.examine(path)).node.same_content(node))
        agreed.emplace(path, node);
  }
  TRY(history_.make_room_for(updates_));
  // A sandbox that was not seeded holds the user's own project, which the wipe guard protects.
  const bool is_project = TRY(history_.settings()).knowledge == Knowledge::kNothing;
  TRY(history_.tables().transact([&]() -> Status {
    TRY(paths.observe(agreed, Paths::Origin::kSeed, nullptr));
    TRY(paths.observe(updates_, is_project ? Paths::Origin::kHost : Paths::Origin::kSandbox,
                      nullptr));
    return history_.set_knowledge(Knowledge::kAll);
  }));
  if (options_.workspace)
    std::ignore = copy_from_workspace(history_, *options_.workspace, agreed, Need::kCopy);
  updates_.clear();
  received_ = 0;
  is_listing_ = false;
  return {};
}

// The bytes come first, so that a step never lacks what could have been kept.
Status RemoteRecorder::store_bytes(const Nodes& nodes) {
  if (!options_.workspace) return {};
  Nodes earlier;
  Nodes changed;
  for (const auto& [path, node] : nodes) {
    const Node newest = TRY(history_.paths().at(path)).newest;
    if (node.is_unsyncable() || newest.same_content(node)) continue;
    earlier.emplace(path, newest);
    changed.emplace(path, node);
  }
  // The Copier may not have come to the seed's versions yet.
  const Result<Nodes> copied =
      copy_from_workspace(history_, *options_.workspace, earlier, Need::kNewest);
  if (copied.code() == EINTR) return copied.error();
  const Status fetched =
      fetch(history_, peer_, changed, Need::kNewest,
            {.inline_contents = std::exchange(inline_contents_, {}), .progress = progress_});
  inline_bytes_ = 0;
  if (lacks_room(fetched.code())) has_lacked_room_ = true;
  return lacks_room(fetched.code()) ? Status() : fetched;
}

// Marks that got no snapshot of their own share this one, which goes to the last command to end.
Status RemoteRecorder::record_snapshot(uint64_t number, bool is_late) {
  std::vector<Mark> marks;
  MountWrites writes;
  WrittenSource written{options_.workspace, *rules_, !options_.agent_writes};
  {
    const Lock lock(mutex_);
    for (const Queued& queued : marks_) {
      if (queued.number > number) break;
      marks.push_back(queued.mark);
      writes.merge(MountWrites(queued.writes));
      written.files.push_back(queued.written.get());
    }
  }
  const auto ends = [](const Mark& mark) { return mark.kind == Mark::Kind::kCommandEnd; };
  if (marks.empty()) return {};
  // The command did not wait for it, and so may have made some of these changes.
  if (is_late && marks.back().kind == Mark::Kind::kCommandStart &&
      std::ranges::none_of(marks, ends))
    return {};
  const auto last_end = std::find_if(marks.rbegin(), marks.rend(), ends);
  const Mark* owner = last_end != marks.rend() ? &*last_end : &marks.back();

  TRY(history_.make_room_for(updates_));
  SnapshotParts parts{.found = updates_};
  for (const auto& [path, node] : updates_)
    if (writes.contains(path)) parts.by_mount.emplace(path, node);
  TRY(add_written_versions(history_, written, parts));
  TRY(store_bytes(updates_));
  if (std::exchange(has_kept_bytes_, false)) peer_.release_snapshots(number);
  const auto record = [&]() -> Status {
    const auto observe = [&](const Nodes& nodes, const OpenStep& step, bool by_command) {
      return history_.paths().observe(
          nodes, by_command ? Paths::Origin::kCommand : Paths::Origin::kSandbox,
          options_.workspace ? &step : nullptr);
    };
    OpenStep mount_step(options_.agent_writes ? StepKind::kAgentWrite : StepKind::kMountWrite);
    TRY(observe(parts.by_mount, mount_step, false));
    TRY(history_.close(mount_step));
    for (const Mark& mark : marks) {
      OpenStep step;
      if (&mark == owner) TRY(observe(updates_, step, ends(mark) || !commands_.is_idle()));
      TRY(mark.kind == Mark::Kind::kCut ? commands_.cut(step)
          : ends(mark)                  ? commands_.end(mark.command, mark.words, mark.status, step)
                                        : commands_.begin(mark.command, mark.words, step));
    }
    return {};
  };
  TRY(updates_.empty() ? record() : history_.tables().transact(record));
  updates_.clear();
  received_ = 0;
  const Lock lock(mutex_);
  for (const WrittenFiles* files : written.files) write_log_.release(*files);
  marks_.erase(marks_.begin(), marks_.begin() + std::ssize(marks));
  return {};
}

Result<std::vector<std::pair<RelPath, Error>>> RemoteRecorder::fetch_pending(
    const sync::OnProgress& progress) {
  std::vector<std::pair<RelPath, Error>> unkept;
  const std::optional<PlaceRecord> place = TRY(history_.workspace());
  if (!options_.workspace || !place) return unkept;
  Nodes lacking;
  for (const auto& [path, base] : TRY(history_.paths().pending(place->id))) {
    const PathRecord record = TRY(history_.paths().at(path));
    if (!record.hidden_by && has_bytes(record.newest) && !record.newest.same_content(base) &&
        !TRY(history_.store().find(path, record.newest)))
      lacking.emplace(path, record.newest);
  }
  const Status fetched = fetch(history_, peer_, lacking, Need::kNewest, {.progress = progress});
  if (fetched) return unkept;
  if (!lacks_room(fetched.code())) return fetched.error();
  for (const auto& [path, node] : lacking)
    if (!TRY(history_.store().find(path, node))) unkept.emplace_back(path, fetched.error());
  return unkept;
}

Status RemoteRecorder::apply(sync::Source& from, std::vector<sync::TransferItem>& items,
                             const sync::TransferOptions& options,
                             std::vector<sync::Outcome>& outcomes) {
  return ending_session(
      sync::transfer_and_flush(from, peer_, items, options, outcomes,
                               [this](sync::Report report) { return take(std::move(report)); }));
}

}  // namespace hermitfs::history
