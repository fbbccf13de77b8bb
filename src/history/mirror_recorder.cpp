#include "history/mirror_recorder.h"

#include <spdlog/spdlog.h>

#include "history/intents.h"
#include "history/target.h"
#include "history/versions.h"
#include "sync/content.h"
#include "sync/reconcile.h"

namespace hermitfs::history {
namespace {

// This much of a step is stored before its command returns, and the rest in the background.
constexpr size_t kFilesCopiedAtOnce = 64;
constexpr uint64_t kBytesCopiedAtOnce = 256 << 10;
constexpr size_t kMaxInlineHeldBytes = 1 << 20;
constexpr size_t kMaxUnstoredEntries = 1024;

}  // namespace

Node screened(const Rules& rules, const RelPath& path, const Node& node) {
  if (!node.is_syncable() || rules.judge(path, Rules::type_of(node.file_mode())).goes_up())
    return node;
  return {.kind = sync::Kind::kLeftOut, .mode = static_cast<uint16_t>(node.file_mode() & S_IFMT)};
}

Result<std::unique_ptr<MirrorRecorder>> MirrorRecorder::create(History& history, Options options) {
  const Place place = TRY(history.set_workspace(options.workspace->root_path(), true)).id;
  TRY(recover_steps(history));
  std::unique_ptr<MirrorRecorder> recorder(new MirrorRecorder(history, std::move(options), place));
  recorder->knows_tree_ = TRY(history.settings()).knowledge == HistorySettings::Knowledge::kAll;
  for (const auto& [path, base] : TRY(history.paths().pending(place))) {
    if (TRY(history.paths().at(path)).is_out_of_sight()) continue;
    recorder->held_.emplace(path, base);
    recorder->recent_.insert(path);
  }
  return recorder;
}

MirrorRecorder::MirrorRecorder(History& history, Options options, Place place)
    : history_(history),
      options_(std::move(options)),
      place_(place),
      commands_(history),
      mount_step_(options_.admit_loss ? StepKind::kAgentWrite : StepKind::kMountWrite) {}

void MirrorRecorder::start() {
  copier_.emplace(history_, options_.workspace, nullptr);
  copier_->yield();
}

void MirrorRecorder::note(const Status& status) {
  if (status) return;
  const Lock lock(mutex_);
  if (problem_ != status.error().message)
    spdlog::warn("cannot record the history: {}", status.error().message);
  problem_ = status.error().message;
}

std::string MirrorRecorder::problem() const {
  const Lock lock(mutex_);
  return problem_;
}

void MirrorRecorder::note_activity() {
  last_change_ = Clock::now();
  if (!first_change_) first_change_ = last_change_;
}

void MirrorRecorder::close_host_steps() {
  for (OpenStep* step : {&adopt_step_, &workspace_step_, &mount_step_})
    if (const Result<int64_t> closed = history_.close(*step); !closed) note(closed.error());
  const Lock lock(mutex_);
  writes_ = {};
}

// The host's steps stay open, since the command does not wait for the outcome of their pushes.
uint64_t MirrorRecorder::begin_command(const std::vector<std::string>& words) {
  if (copier_) copier_->yield();
  note(commands_.begin(++last_command_, words, sandbox_step_));
  const Lock lock(mutex_);
  writes_ = {};
  return last_command_;
}

void MirrorRecorder::end_command(uint64_t id, const std::vector<std::string>& words,
                                 std::optional<int> status) {
  if (copier_) copier_->yield();
  close_host_steps();
  if (id == CommandSteps::kJob && jobs_ == 0) id = CommandSteps::kEarlierJob;
  note(commands_.end(id, words, status, sandbox_step_));
  first_change_.reset();
  copy_recent();
}

void MirrorRecorder::cut() {
  close_host_steps();
  note(commands_.cut(sandbox_step_));
  first_change_.reset();
  copy_recent();
}

std::optional<Clock::time_point> MirrorRecorder::due() const {
  if (!first_change_) return std::nullopt;
  return std::min<Clock::time_point>(last_change_ + kQuietStepTime,
                                     *first_change_ + kLongestOpenStep);
}

void MirrorRecorder::cut_if_quiet() {
  copy_recent();
  const auto now = Clock::now();
  if (!first_change_ || now < *due()) return;
  if (commands_.is_idle() && (jobs_ == 0 || now >= *first_change_ + kLongestOpenStep)) return cut();
  close_host_steps();
  first_change_.reset();
}

void MirrorRecorder::copy_recent() {
  Nodes soon;
  uint64_t bytes = 0;
  for (auto next = recent_.begin(); next != recent_.end() && soon.size() < kFilesCopiedAtOnce;
       ++next) {
    const Node newest = history_.paths().at(*next).value_or({}).reported();
    if (newest.size > kBytesCopiedAtOnce - bytes) break;
    bytes += newest.size;
    soon.emplace(*next, newest);
  }
  const Result<Nodes> lacking =
      copy_from_workspace(history_, *options_.workspace, soon, Need::kCopy);
  for (const auto& [path, node] : soon)
    if (lacking && !lacking->contains(path)) recent_.erase(path);
  if (copier_) copier_->copy_soon(recent_);
  recent_.clear();
}

Status MirrorRecorder::keep(const RelPath& path, const Node& before, const Node& after,
                            bool appends) {
  latest_applied_.reset();
  if (same_version(before, after)) return {};
  note_activity();
  if (after.has_content()) recent_.insert(path);
  // What the sandbox had before its first sync is nobody's change, so no undo may delete it.
  if (!knows_tree_ && before.absent()) return {};
  Transition transition{before, after};
  if (!before.absent()) transition.ownership = unusual_ownership(*options_.workspace, path);
  applied_.emplace_back(path, transition);
  const auto store = [&]() -> Status {
    if (!before.has_content() && applied_.size() < kMaxUnstoredEntries) return {};
    TRY(history_.make_room_for({{path, after}}));
    // What this step has put there itself need not be kept, but the start of it may be the only
    // copy of what it found there. A large file that only grows keeps its own earlier versions.
    const std::optional<StepEntry> last = TRY(history_.steps().latest_entry(place_, path));
    const bool is_intermediate = last && last->step == sandbox_step().id &&
                                 same_version(last->after, before) &&
                                 before.size >= sync::kLargeFile;
    const Node& found = is_intermediate ? last->before : before;
    if (!before.same_content(after) && !(appends && before.size >= sync::kLargeFile) &&
        !(is_intermediate && TRY(history_.store().find(path, found))))
      TRY(history_.keep(*options_.workspace, path, found, !knows_tree_));
    return record_applied();
  };
  const Status stored = store();
  if (stored) return latest_applied_.emplace(path, std::move(transition)), Status();
  applied_.pop_back();
  return stored.code() == sync::kRaced
             ? stored
             : stored.error().within("its present content cannot be kept");
}

void MirrorRecorder::cancel() {
  if (const auto applied = std::exchange(latest_applied_, std::nullopt))
    applied_.push_back({applied->first, {applied->second.after, applied->second.before}});
}

Status MirrorRecorder::record_applied() {
  if (applied_.empty()) return {};
  TRY(history_.tables().transact([this]() -> Status {
    for (const auto& [path, transition] : applied_)
      TRY(history_.steps().record(sandbox_step(), place_, path, transition));
    return {};
  }));
  applied_.clear();
  return {};
}

// Until the first sync is over, a scan cannot tell what the host had before.
void MirrorRecorder::host_changed(const RelPath& path, const Node& before, const Node& after) {
  if (!copier_ || before.is_unsyncable() || after.is_unsyncable()) return;
  host_changes_.try_emplace(path, Transition{before}).first->second.after = after;
}

void MirrorRecorder::sandbox_changed(const sync::Update& update) {
  if (!knows_tree_ || must_compare_) return;
  sandbox_changes_[update.path] = update.node;
  if (update.content && (inline_bytes_ += update.content->size()) <= kMaxInlineHeldBytes)
    inline_contents_.try_emplace(Digest::of(*update.content), *update.content);
}

void MirrorRecorder::pushed(const RelPath& path, const Node& result) {
  if (knows_tree_) pushes_[path] = result;
}

void MirrorRecorder::lost_track(bool is_new) {
  must_compare_ = true;
  sandbox_changes_.clear();
  if (!is_new) return;
  if (knows_tree_ && copier_) note(note_root_removal());
  knows_tree_ = false;
  left_alone_.forget();
  pushes_.clear();
  note(history_.set_knowledge(HistorySettings::Knowledge::kNothing));
}

Status MirrorRecorder::note_root_removal() {
  TRY(record_applied());
  cut();
  RootRemoval removal = TRY(find_root_removal(history_));
  for (const auto& [path, base] : held_)
    if (const Node newest = TRY(history_.paths().at(path)).newest; !newest.absent())
      removal.lost.emplace(path, newest);
  if (!removal.lost.empty()) root_removal_ = std::move(removal);
  return {};
}

Status MirrorRecorder::record_host_changes() {
  Steps& steps = history_.steps();
  for (auto [path, change] : host_changes_) {
    Lock lock(mutex_);
    const auto replaced = replaced_.extract(path);
    if (replaced) {
      lock.unlock();
      TRY(steps.record(workspace_step_, place_, path, {change.before, replaced.mapped()}));
      change.before = replaced.mapped();
      lock.lock();
    }
    const bool by_mount = change.changes_path() && writes_.take(path);
    lock.unlock();
    // A pull or an undo has recorded its own changes, even one that was cut short.
    const std::optional<StepEntry> last = TRY(steps.latest_entry(place_, path));
    if (cause_ != nullptr && last && last->step == cause_->id) continue;
    if (last && same_version(last->before, change.before) &&
        same_version(last->after, change.after))
      continue;
    TRY(steps.record(by_mount ? mount_step_ : workspace_step_, place_, path, std::move(change)));
  }
  return {};
}

// Each belongs to the step that changed the host's file, if that is still open.
Status MirrorRecorder::record_pushes() {
  for (const auto& [path, node] : pushes_) {
    const std::optional<StepEntry> last = TRY(history_.steps().latest_entry(place_, path));
    const int64_t by = last ? last->step : 0;
    const OpenStep* step = by == mount_step_.id                            ? &mount_step_
                           : by != workspace_step_.id && cause_ != nullptr ? cause_
                                                                           : &workspace_step_;
    // An agent's write is not the host's own version, however late it is sent.
    const StepKind kind = last && last->after.same_content(node)
                              ? TRY(history_.steps().of(*last)).info.kind
                              : step->info.kind;
    const bool is_own = kind == StepKind::kWorkspace || kind == StepKind::kMountWrite;
    TRY(history_.paths().observe({{path, node}},
                                 is_own ? Paths::Origin::kHost : Paths::Origin::kSandbox, step));
    if (node.has_content()) recent_.insert(path);
  }
  return {};
}

Status MirrorRecorder::record_sandbox_changes(const Rules& rules, Paths::Origin origin) {
  Nodes by_mount;  // to a held path, which goes straight to the sandbox
  Lock lock(mutex_);
  for (auto& [path, node] : sandbox_changes_)
    if (node.has_content() && writes_.take(path)) by_mount.emplace(path, node);
  lock.unlock();
  for (auto& [path, node] : sandbox_changes_) {
    node = screened(rules, path, node);
    if (by_mount.contains(path)) by_mount[path] = node;
    if (node.has_content() && (knows_tree_ || recent_.size() < kFilesCopiedAtOnce))
      recent_.insert(path);
  }
  TRY(history_.paths().observe(by_mount, origin, &mount_step_));
  return history_.paths().observe(sandbox_changes_, origin,
                                  knows_tree_ ? &sandbox_step() : nullptr);
}

Status MirrorRecorder::compare(const sync::SyncState& sync_state) {
  std::vector<const sync::Row*> known;
  TRY(history_.paths().for_each({}, [&](const RelPath& path, const PathRecord& record) {
    const auto row = sync_state.rows().find(path);
    const Node now = row == sync_state.rows().end() ? Node() : row->second.now.sandbox;
    if (row != sync_state.rows().end()) known.push_back(&*row);
    if (now != record.reported()) sandbox_changes_[path] = now;
    return true;
  }));
  std::ranges::sort(known);
  for (const sync::Row& row : sync_state.rows())
    if (!row.second.now.sandbox.absent() && !std::ranges::binary_search(known, &row))
      sandbox_changes_.emplace_hint(sandbox_changes_.end(), row.first, row.second.now.sandbox);
  return {};
}

void MirrorRecorder::commit(const sync::SyncState* sync_state, const Rules& rules) {
  const bool compares = must_compare_ && knows_tree_ && sync_state != nullptr;
  if (sync_state == nullptr) lost_track(false);
  if (!compares && applied_.empty() && host_changes_.empty() && pushes_.empty() &&
      sandbox_changes_.empty())
    return;
  note_activity();
  Status stored = history_.make_room_for(sandbox_changes_);
  if (stored)
    stored = history_.tables().transact([&]() -> Status {
      TRY(record_applied());
      TRY(record_host_changes());
      TRY(record_pushes());
      if (compares) TRY(compare(*sync_state));
      if (compares) TRY(record_intended(history_, sandbox_changes_, cause_));
      const bool by_command = cause_ == nullptr && (!commands_.is_idle() || jobs_ > 0);
      return record_sandbox_changes(rules,
                                    by_command ? Paths::Origin::kCommand : Paths::Origin::kSandbox);
    });
  host_changes_.clear();
  pushes_.clear();
  sandbox_changes_.clear();
  if (compares || !stored) must_compare_ = !stored;
  note(stored);
  const Lock lock(mutex_);
  if (stored) problem_.clear();
}

void MirrorRecorder::synced(const sync::SyncState& sync_state, const Rules& rules) {
  const bool is_first = !knows_tree_;
  if (is_first) {
    const Status stored = history_.tables().transact([&]() -> Status {
      TRY(record_applied());
      TRY(compare(sync_state));
      TRY(record_sandbox_changes(rules, Paths::Origin::kSeed));
      return history_.set_knowledge(HistorySettings::Knowledge::kAll);
    });
    sandbox_changes_.clear();
    if (!stored) return note(stored);
    knows_tree_ = true;
    must_compare_ = false;
  }
  note(left_alone_.follow(sync_state));
  note(store_held(sync_state, is_first));
  inline_contents_.clear();
  inline_bytes_ = 0;
}

Status MirrorRecorder::store_held(const sync::SyncState& sync_state, bool is_first) {
  Nodes held;
  Nodes at_hand;
  unfetched_ = [&] {
    Nodes wanted = is_first ? left_alone_.small_files(sync_state) : Nodes();
    const auto want = [&](const RelPath& path, const Node& node) {
      if (has_bytes(node))
        (inline_contents_.contains(node.digest) ? at_hand : wanted).emplace(path, node);
    };
    const auto want_if_left_alone = [&](const RelPath& path) {
      if (!is_first && left_alone_.contains(path)) want(path, sync_state.at(path).now.sandbox);
    };
    for (const RelPath& path : recent_) want_if_left_alone(path);
    for (const auto& [path, node] : unfetched_) want_if_left_alone(path);
    for (const sync::Row* row : sync_state.dirty()) {
      const auto& [path, state] = *row;
      const sync::Action action = sync::decide(state);
      if ((action != sync::Action::kPull && action != sync::Action::kConflict) ||
          same_version(state.now.sandbox, state.base.nodes.sandbox))
        continue;
      held.emplace_hint(held.end(), path, state.base.nodes.sandbox);
      if (!held_.contains(path) || recent_.contains(path) || unfetched_.contains(path))
        want(path, state.now.sandbox);
    }
    return wanted;
  }();
  if (held != held_)
    TRY(history_.tables().transact([&]() -> Status {
      Paths& paths = history_.paths();
      for (const auto& [path, base] : held_)
        if (!held.contains(path)) TRY(paths.set_base(place_, path, TRY(paths.at(path)).newest));
      for (const auto& [path, base] : held)
        if (!held_.contains(path) || held_.at(path) != base)
          TRY(paths.set_base(place_, path, base));
      return {};
    }));
  held_ = std::move(held);
  if (at_hand.empty()) return {};
  Versions nowhere(history_.store(), nullptr);
  return fetch(history_, nowhere, at_hand, Need::kNewest, {.inline_contents = inline_contents_});
}

Status MirrorRecorder::fetch_held(sync::Source& sandbox) {
  for (auto next = unfetched_.begin(); next != unfetched_.end();) {
    const bool is_newest = TRY(history_.paths().at(next->first)).reported() == next->second;
    next = is_newest ? std::next(next) : unfetched_.erase(next);
  }
  const Status fetched = fetch(history_, sandbox, unfetched_, Need::kNewest);
  if (!fetched && !lacks_room(fetched.code())) return fetched;
  unfetched_.clear();
  return {};
}

void MirrorRecorder::on_write(const RelPath& path, bool below) {
  const Lock lock(mutex_);
  writes_.add(path, below);
}

Status MirrorRecorder::before_loss(const RelPath& path, Loss loss) {
  const Status kept = keep_unrecorded(path, loss);
  if (!options_.admit_loss) return {};
  if (lacks_room(kept.code())) return kept;
  return loss == Loss::kAll ? options_.admit_loss(path) : Status();
}

// The workspace's file may be in no store yet, or be newer than any scan. A person's large file is
// not worth making them wait.
Status MirrorRecorder::keep_unrecorded(const RelPath& path, Loss loss) {
  {
    const Lock lock(mutex_);
    if (writes_.contains(path) || replaced_.contains(path)) return {};
  }
  PinnedTree& workspace = *options_.workspace;
  const Attr attr = TRY(workspace.stat(path));
  const bool may_wait = options_.admit_loss && loss != Loss::kPart;
  if (!attr.is_file() || (attr.size >= sync::kLargeFile && !may_wait)) return {};
  const sync::HashResult hashed = TRY(sync::hash_file(workspace, path, attr, {}));
  const Node node{.kind = sync::Kind::kFile,
                  .mode = static_cast<uint16_t>(attr.mode & sync::kSyncedModeBits),
                  .size = hashed.size,
                  .mtime_ns = hashed.mtime_ns,
                  .digest = hashed.digest};
  const PathRecord record = TRY(history_.paths().at(path));
  const std::optional<StepEntry> last = TRY(history_.steps().latest_entry(place_, path));
  const bool is_known =
      record.newest.same_content(node) || (last && last->after.same_content(node));
  // What the rules hide from the history is none of its business.
  if (record.hidden_by || (record.newest.absent() && !last && !may_wait)) return {};
  TRY(history_.keep(workspace, path, node, !is_known));
  const Lock lock(mutex_);
  if (!is_known) replaced_.emplace(path, node);
  return {};
}

}  // namespace hermitfs::history
