#include "remotefs/write_behind.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <set>
#include <system_error>

#include "base/crypto.h"
#include "base/io.h"
#include "base/text.h"
#include "remotefs/refused_copies.h"

namespace hermitfs {
namespace {

std::string reason_for_refusal(int code) {
  if (code == kRivalChange || code == EEXIST) return "it was changed in the sandbox meanwhile";
  if (code == kSourceChanged)
    return "the file that was to get this name has changed in the sandbox, or is gone";
  if (code == kNeedsRefused) return "it depends on a change that is not known to be made";
  if (code == ChangeJournal::kRootReplaced) return "the remote folder was replaced meanwhile";
  return std::generic_category().message(code);
}

// The error for a call that a refusal makes fail.
Error refusal_error(const ChangeJournal::Entry& entry) {
  return WriteTracker::refuse({entry.refusal, {}}, "the sandbox refused a change to " +
                                                       printable(entry.change.path().str()) + ": " +
                                                       reason_for_refusal(entry.refusal));
}

// Whether the change writes to this file of the sandbox's, or gives it a name. The file then holds
// bytes that the journal does not.
bool builds_on(const msg::Deferred& change, const FileId& id) {
  const std::optional<msg::Seen>& file = change.file_op ? change.target.seen : change.source.seen;
  return file && file->id == id;
}

// The `.git` folder in which this rename makes a ref or the index point at new objects.
std::optional<RelPath> repository_committed_to(const msg::PathOp& request) {
  if (request.kind != msg::PathOp::Kind::kRename || !request.from->name().ends_with(".lock"))
    return std::nullopt;
  for (RelPath folder = request.path.parent(); !folder.is_root(); folder = folder.parent())
    if (folder.name().ends_with(".git")) return folder;
  return std::nullopt;
}

}  // namespace

WriteBehind::WriteBehind(RemoteState& state, Tree& tree, ChangeJournal journal, Options options)
    : state_(state), tree_(tree), options_(std::move(options)), journal_(std::move(journal)) {
  const StateLock lock(state_);
  state_.behind = this;
  is_new_to_user_ = is_new_to_fsync_ = journal_.refused() > 0;
  if (journal_.refused() == 0 || journal_.outstanding() > 0) forget_refusals();
  send_outstanding();
}

bool WriteBehind::store(msg::Deferred& change) {
  const Status stored = journal_.add(change);
  const std::string problem =
      stored ? "" : "changes wait, since the journal fails: " + stored.error().message;
  if (!stored && problem != problem_) spdlog::warn("{}", problem);
  problem_ = problem;
  return static_cast<bool>(stored);
}

void WriteBehind::send(msg::Deferred change, Permit credit, Finish finish) {
  const uint64_t serial = change.serial;
  unanswered_.insert(serial);
  state_.client.send_lasting(
      std::move(change),
      [this, serial, finish = std::move(finish)](Result<msg::DeferredOutcome> outcome)
          REQUIRES(state_.mutex) {
            on_answer(serial, outcome ? std::move(*outcome) : msg::DeferredOutcome{outcome.code()},
                      finish);
          },
      std::move(credit));
}

// The caches know nothing of these, so they learn of them as of a call that was abandoned.
void WriteBehind::send_outstanding() {
  for (const auto& [serial, entry] : journal_.entries()) {
    if (entry.refusal != 0) continue;
    is_resending_ = true;
    send(entry.change, nullptr,
         [this, request = entry.change.path_op](msg::DeferredOutcome outcome)
             REQUIRES(state_.mutex) {
               if (!outcome.effects) return;
               if (request)
                 std::ignore = state_.apply(*request, std::move(*outcome.effects), true);
               else
                 state_.updater.apply(std::move(*outcome.effects), true);
             });
  }
  if (unanswered_.empty() && journal_.refused() > 0) keep_refused();
}

void WriteBehind::on_answer(uint64_t serial, msg::DeferredOutcome outcome, const Finish& finish) {
  if (outcome.refusal < 0 || outcome.refusal > EHWPOISON) outcome.refusal = EIO;
  if (outcome.refusal != 0) outcome.effects.reset();
  const bool refused = outcome.refusal != 0;
  const bool as_foreseen = outcome.effects.has_value();
  const msg::Deferred& change = journal_.entries().at(serial).change;
  std::vector<RelPath> paths;
  if (!change.file_op) paths.push_back(change.path());
  if (const auto from = change.from()) paths.push_back(*from);

  journal_.answer(serial, outcome);
  unanswered_.erase(serial);
  if (refused) is_new_to_user_ = is_new_to_fsync_ = true;
  if (refused && outcome.refusal != kNeedsRefused)
    std::ignore = refusal_error(journal_.entries().at(serial));  // which logs it
  finish(std::move(outcome));

  TreeObserver& observer = state_.updater.observer();
  for (const RelPath& path : paths) {
    for (const RelPath& name : {path, path.parent()})
      if (state_.foreseen.answered(name, serial, as_foreseen)) observer.attributes_changed(name);
    if (as_foreseen) continue;
    state_.inodes.expire(path.parent());
    observer.entry_changed(path, false);
    observer.attributes_changed(path.parent());
    // Otherwise the name is right, and a process may be working in it.
    if (!refused) continue;
    observer.name_changed(path);
    unsynced_folders_.insert(path.parent());
  }
  if (!unanswered_.empty()) return;
  if (journal_.refused() > 0) keep_refused();
  if (std::exchange(is_resending_, false) && journal_.refused() == 0) forget_refusals();
}

void WriteBehind::follow(OpenFile& file, uint64_t serial) {
  if (file.deferred++ == 0) file.foreseen_path = file.path;
  file.last_deferred = serial;
}

// Before the answer reaches the caches, which then drop what was foreseen of the file.
void WriteBehind::before_answer(OpenFile& file, const msg::DeferredOutcome& outcome) {
  --file.deferred;
  if (!outcome.effects && outcome.refusal == 0) file.path = file.foreseen_path;
  const Attr& foreseen = state_.inodes.current(file.id);
  if (outcome.refusal == 0 && outcome.left && file.unanswered() == 1 && foreseen.links > 0 &&
      foreseen.size == outcome.left->stamp.size)
    state_.foreseen.keep_times(file.id, outcome.left->stamp, foreseen);
}

bool WriteBehind::defer(msg::Deferred change, const std::shared_ptr<OpenFile>& file, Permit credit,
                        Answer answer) {
  assume_locked();
  const RelPath path = change.path();
  const bool creates = change.open && (change.open->flags & O_CREAT) != 0;
  const std::optional<Place> place = creates ? survey(path) : std::nullopt;
  if (creates && !place) return false;
  if (!creates) change.target = expect(state_.inodes.current(file->id));
  add_needs(path, change);
  if (!store(change)) return false;
  follow(*file, change.serial);
  if (creates) set_name(*place, state_.inodes.current(file->id), change.serial);

  const auto finish = [this, file, creates, answer = std::move(answer)](
                          msg::DeferredOutcome outcome) REQUIRES(state_.mutex) {
    before_answer(*file, outcome);
    if (outcome.effects) return answer(std::move(*outcome.effects));
    if (outcome.refusal != 0) {
      if (creates) file->path.reset();  // what has that name is someone else's
      const int code = outcome.refusal;
      const bool about_space = code == ENOSPC || code == EDQUOT || code == EFBIG;
      return answer(Error{about_space ? code : EIO, reason_for_refusal(code)});
    }
    if (creates && outcome.left) state_.files.bind(file, outcome.left->id);
    file->checked = {};
    state_.updater.invalidate(file->id);
    answer(msg::Effects{});
  };
  send(std::move(change), std::move(credit), finish);
  return true;
}

Result<Permit> WriteBehind::prepare(Lock& lock, size_t bytes, const std::vector<RelPath>& paths) {
  assume_locked();
  Result<Permit> credit = state_.link.try_reserve(bytes);
  if (!*credit) state_.client.unlocked(lock, [&] { credit = state_.link.reserve(bytes); });
  TRY(state_.client.wait(
      lock, [this]() REQUIRES(state_.mutex) { return unanswered_.size() < kMaxDeferred; }));
  for (const RelPath& path : paths)
    if (const auto found = state_.look_up(lock, path); found.code() == EINTR) return found.error();
  return credit;
}

Status WriteBehind::await(Lock& lock, uint64_t serial) {
  return state_.client.wait(lock, [&]() REQUIRES(state_.mutex) {
    return unanswered_.empty() || *unanswered_.begin() > serial;
  });
}

// The program that made a refused change believes in it. So until the user has heard of it, none
// of its names may change. After that, only what is in its way may be removed or moved away.
Status WriteBehind::settle(Lock& lock, const RelPath& path, bool vacates) {
  assume_locked();
  TRY(await(lock, is_resending_ ? journal_.last_serial() : state_.foreseen.latest_around(path)));
  if (journal_.refused() == 0) return {};
  const Result<Attr> found = state_.look_up(lock, path);
  if (!found && !is_gone(found.code())) return found.error();
  const std::optional<FileId> id = found ? state_.inodes.sandbox_id(found->id) : std::nullopt;
  const ChangeJournal::Entry* concerned = nullptr;
  bool is_in_the_way = false;
  for (const auto& [serial, entry] : journal_.entries()) {
    if (entry.refusal == 0) continue;
    if (id && builds_on(entry.change, *id)) return refusal_error(entry);
    const RelPath target = entry.change.path();
    const RelPath source = entry.change.from().value_or(target);
    is_in_the_way |= path == target || path == source;
    if (concerned == nullptr && (path.contains(target) || path.contains(source)))
      concerned = &entry;
  }
  if (concerned == nullptr || (vacates && is_in_the_way && !is_new_to_user_)) return {};
  return refusal_error(*concerned);
}

Status WriteBehind::settle(Lock& lock, const OpenFile& file) {
  assume_locked();
  return state_.client.wait(lock, [&] { return file.deferred == 0; });
}

Status WriteBehind::settle(Lock& lock, const msg::PathOp& request) {
  assume_locked();
  using Kind = msg::PathOp::Kind;
  if (const auto repository = repository_committed_to(request)) {
    const RelPath work_tree = repository->parent();
    TRY(await(lock, state_.foreseen.latest_around(work_tree)));
    for (const auto& [serial, entry] : journal_.entries())
      if (entry.refusal != 0 &&
          (is_new_to_user_ ? work_tree : *repository).contains(entry.change.path()))
        return refusal_error(entry);
  }
  const bool removes = request.kind == Kind::kUnlink || request.kind == Kind::kRmdir;
  const bool moves = request.kind == Kind::kRename && (request.mode & RENAME_EXCHANGE) == 0;
  std::vector<std::pair<RelPath, bool>> paths{{request.path, removes}};
  if (request.from) paths.emplace_back(*request.from, moves);
  for (const auto& [path, vacates] : paths) {
    const Result<Attr> found = state_.look_up(lock, path);
    if (const auto file = found ? state_.files.find(found->id) : nullptr) TRY(settle(lock, *file));
    // What has to be put right may be a folder's permissions, or that it is missing.
    if ((request.kind == Kind::kChange && found && found->is_folder()) ||
        (request.kind == Kind::kMake && !is_new_to_user_))
      TRY(await(lock, state_.foreseen.latest_around(path)));
    else
      TRY(settle(lock, path, vacates));
  }
  return {};
}

Status WriteBehind::check_fsync(const FileId& id, const std::optional<RelPath>& folder) {
  assume_locked();
  const bool is_owed = folder && unsynced_folders_.erase(*folder) > 0;
  const bool is_new = std::exchange(is_new_to_fsync_, false);
  if (journal_.refused() == 0) return {};
  const std::optional<FileId> real = state_.inodes.sandbox_id(id);
  for (const auto& [serial, entry] : journal_.entries())
    if (entry.refusal != 0 && (is_new || is_owed || (real && builds_on(entry.change, *real))))
      return refusal_error(entry);
  return {};
}

// From now on the journal may hold the only copy for long, so it is put on the disk too.
void WriteBehind::keep_refused() {
  ++copy_jobs_;
  copier_.post([this, changes = journal_.changes(), journal = journal_.path()] {
    const UniqueFd fd(::open(journal.c_str(), O_RDONLY | O_CLOEXEC));
    const Status synced = check_call(::fsync(fd.get()), printable(journal));
    Status kept = copy_refused(changes, &tree_, options_.copies_folder);
    if (!synced) kept = synced;
    const StateLock lock(state_);
    if (!kept) problem_ = "not all that was refused is copied: " + kept.error().message;
    --copy_jobs_;
    state_.client.notify();
  });
}

void WriteBehind::forget_refusals() {
  problem_.clear();
  unsynced_folders_.clear();
  copier_.post([this] {
    std::error_code ignored;
    std::filesystem::remove_all(options_.copies_folder, ignored);
  });
}

WriteBehind::Report WriteBehind::report() {
  Report report;
  if (::access(options_.copies_folder.c_str(), F_OK) == 0)
    report.copies_folder = options_.copies_folder;
  const StateLock lock(state_);
  report.outstanding = unanswered_.size();
  report.problem = problem_;
  std::set<RelPath> named;
  for (const bool causes : {true, false})
    for (const auto& [serial, entry] : journal_.entries())
      if (entry.refusal != 0 && (entry.refusal != kNeedsRefused) == causes &&
          named.insert(entry.change.path()).second)
        report.refused.push_back({entry.change.path(), reason_for_refusal(entry.refusal)});
  if (journal_.entries().empty()) report.copies_folder.clear();
  return report;
}

// After a refusal nothing more is deferred, so the second wait is short.
Status WriteBehind::await_all(Lock& lock) {
  TRY(await(lock, journal_.last_serial()));
  return state_.client.wait(lock, [this]() REQUIRES(state_.mutex) {
    return journal_.refused() == 0 || (unanswered_.empty() && copy_jobs_ == 0);
  });
}

Status WriteBehind::drain() {
  StateLock lock(state_);
  return await_all(lock);
}

bool WriteBehind::take_new_refusals() {
  const StateLock lock(state_);
  is_new_to_fsync_ = false;
  return std::exchange(is_new_to_user_, false) && journal_.refused() > 0;
}

Status WriteBehind::retry_refused() {
  StateLock lock(state_);
  TRY(await_all(lock));
  if (journal_.refused() == 0) return {};
  TRY(state_.link.admit());
  TRY(journal_.renew_refused());
  send_outstanding();
  return await_all(lock);
}

Result<std::string> WriteBehind::discard_refused() {
  StateLock lock(state_);
  TRY(await_all(lock));
  if (journal_.refused() == 0) return std::string();
  std::string kept = options_.copies_folder + "-" + random_hex(4);
  if (::rename(options_.copies_folder.c_str(), kept.c_str()) != 0) {
    if (errno != ENOENT) return os_error(printable(options_.copies_folder));
    kept.clear();
  }
  TRY(journal_.discard_refused());
  forget_refusals();
  return kept;
}

void WriteBehind::finish() {
  StateLock lock(state_);
  std::ignore = await_all(lock);
  std::ignore = journal_.compact(true);
  if (unanswered_.empty()) return;
  // The journal goes with the sandbox, which may never come back.
  const std::vector<msg::Deferred> changes = journal_.changes();
  state_.client.unlocked(
      lock, [&] { std::ignore = copy_refused(changes, &tree_, options_.copies_folder); });
}

}  // namespace hermitfs
