#include "remotefs/remote_file.h"

#include <fcntl.h>

#include "base/text.h"
#include "remotefs/write_behind.h"

namespace hermitfs {
namespace {

// Smaller changes go ahead of those that wait for the window, up to this many for a file.
constexpr size_t kSmallChange = 16 << 10;
constexpr uint64_t kMaxChangesOutOfTurn = 8;
// A file that changed this recently may well be replaced again before the agent can open it.
constexpr std::chrono::nanoseconds kHotTime = 5s;

// Programs read the end of such a file at once: git's packs, and zip archives.
bool has_index_at_end(std::string_view name) {
  constexpr std::array kEndings = {".pack", ".idx", ".zip", ".jar", ".whl"};
  return std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

// Whether someone in the sandbox has lately made or changed the file, and so may well replace it.
bool is_hot(const RemoteState& state, const Attr& attr) REQUIRES(state.mutex) {
  const int64_t lately = state.link.remote_clock_ns() - kHotTime.count();
  return (attr.ctime_ns > lately && !state.writes.is_last_changed_by_us(attr)) ||
         (attr.id.birth_ns > lately && !state.writes.is_created_by_us(attr.id));
}

}  // namespace

// A change that awaits its answer, with all that the answer needs: the RemoteFile may be gone.
struct RemoteFile::PendingChange {
  RemoteState& state;
  std::shared_ptr<OpenFile> file;
  std::shared_ptr<OpenHandle> handle;
  std::shared_ptr<Outcome> outcome;
  std::optional<RelPath> path;  // as sent
  bool deferred = false;
  bool opens = false;
  bool creates = false;
  bool empties = false;
  bool changes_content = false;
  bool overwrites = false;
  // For data that is not all zeros: how far before its end the last other byte lies, from 1.
  std::optional<uint64_t> nonzero_from_end;
  std::optional<uint64_t> end;  // of a write, as opposed to an append

  void operator()(Result<msg::Effects> effects) const REQUIRES(state.mutex) {
    if (!effects) effects = outcome->root_cause(effects.error(), *handle);
    if (opens) {
      state.inodes.drop_pending_name(*path, file->id);
      if (effects && !effects->files.empty()) state.files.bind(file, effects->files[0].after.id);
      if (effects && effects->redirected)
        handle->redirected.emplace(*path, effects->redirected->id);
    }
    if (opens && !deferred) state.waited_for_change(*path);
    // The journal keeps a deferred change that is refused, so that is no lost write.
    if (changes_content && (effects || !deferred)) track(effects);
    const bool as_predicted = effects && !effects->redirected;
    if (effects) {
      state.updater.apply(std::move(*effects));
    } else {
      outcome->for_write = outcome->for_sync = effects.error();
      if (!outcome->for_close) outcome->for_close = effects.error();
    }
    if (!as_predicted) {
      if (path) state.inodes.expire(path->parent());
      if (opens && !effects) state.updater.observer().name_changed(*path);
      state.updater.invalidate(file->id);
    }
    ++outcome->answered;
    state.count_answer(*file);
  }

  void track(const Result<msg::Effects>& effects) const REQUIRES(state.mutex) {
    WriteTracker& writes = state.writes;
    const auto& other = handle->redirected;
    const std::optional<RelPath> now = other ? other->first : file->path;
    if (!effects) {
      if (outcome->awaited) return;
      const FileId id =
          other ? state.inodes.from_agent({.id = other->second, .mode = S_IFREG}).id : file->id;
      if (opens && path) return writes.lost_by_name(id, *path, effects.error());
      // If the sandbox has just replaced the file, the old name is still what the user knows it by.
      const bool replaced = !now && state.inodes.confirmed(file->id)->links > 0;
      return writes.lost(id, replaced ? path : now, effects.error());
    }
    if (!effects->redirected && effects->files.empty()) return;
    const Attr after = state.inodes.from_agent(effects->redirected ? *effects->redirected
                                                                   : effects->files[0].after);
    if (empties) writes.emptied(after.id);
    if (const auto loss = now && !empties && !creates ? writes.loss_by_name(*now) : std::nullopt)
      writes.lost(after.id, now, *loss);
    if (after.links > 0) writes.acknowledged(after, now, creates);
    if (overwrites) writes.overwritten(after.id);
    if (const uint64_t last = end.value_or(after.size);
        nonzero_from_end && nonzero_from_end <= last)
      writes.wrote_nonzero(after.id, last - *nonzero_from_end);
  }
};

// The agent says ESTALE of any file that it cannot find. If the file's creation failed, or a
// restart undid it, then that is what the caller has to know.
Error RemoteFile::Outcome::root_cause(const Error& error, const OpenHandle& handle) const {
  if (error.code != ESTALE) return error;
  if (for_close) return *for_close;
  return handle.caught_by_restart ? WriteTracker::restart_error() : error;
}

std::optional<Error> RemoteFile::Outcome::report(std::optional<Error>& failure) {
  reported |= failure.has_value();
  return std::exchange(failure, std::nullopt);
}

Status RemoteFile::open(const RelPath& path, const OpenOptions& options) {
  StateLock lock(state_);
  const bool reads = (options.flags & (O_ACCMODE | O_TRUNC)) == O_RDONLY;
  const bool creates = (options.flags & O_CREAT) != 0;
  if (state_.behind != nullptr && (!reads || creates)) {
    if (TRY(open_ahead(lock, path, options))) return {};
    TRY(state_.behind->settle(lock, path));
  }
  if (options.held && !options.expected) return open_latest(lock, path, true);
  if (options.held && state_.files.find(*options.expected))
    return open_to_write(lock, path, Attr(state_.inodes.current(*options.expected)), options);

  if (creates && (options.flags & O_EXCL) != 0) return create(lock, path, options, true);
  const auto looked_up = state_.look_up(lock, path);
  if (looked_up.code() == ENOENT && creates) return create(lock, path, options, false);
  const Attr found = TRY(looked_up);
  if (found.id != options.expected.value_or(found.id)) return os_error("open", ESTALE);
  if (!found.is_file()) return os_error("open", found.is_folder() ? EISDIR : ELOOP);

  const Status opened =
      reads ? open_to_read(lock, path, found) : open_to_write(lock, path, found, options);
  if (!is_gone(opened.code()) || options.expected || (!reads && !creates)) return opened;
  detach();
  return creates ? create(lock, path, options, true) : open_latest(lock, path, false);
}

// Only a file that is written from scratch is deferred. Whoever opens one in another way may well
// share it, as a log or a database.
Result<bool> RemoteFile::open_ahead(Lock& lock, const RelPath& path, const OpenOptions& options) {
  const auto has = [&](int flags) { return (options.flags & flags) != 0; };
  const int access = options.flags & O_ACCMODE;
  const bool from_scratch = has(O_TRUNC) || (has(O_CREAT) && (has(O_EXCL) || access == O_WRONLY));
  if (options.held || access == O_RDONLY || !from_scratch || !state_.behind->is_ready())
    return false;
  Permit credit = TRY(state_.behind->prepare(lock, 0, {path}));
  const std::optional<WriteBehind::Place> place = state_.behind->survey(path);
  if (!place) return false;

  const std::optional<Attr>& found = place->entry;
  if (found ? has(O_EXCL) || !has(O_TRUNC) || !found->is_file() || found->links != 1 ||
                  found->id != options.expected.value_or(found->id) ||
                  !is_sure_to_allow(*found, S_IWUSR | S_IRUSR)
            : !has(O_CREAT) || options.expected ||
                  !is_sure_to_allow(place->folder, S_IWUSR | S_IXUSR))
    return false;
  attach(path, found ? *found : absent_file(options.mode), state_.files.new_handle(access));
  const msg::Open request{.handle = announce(),
                          .flags = access | (found ? O_TRUNC : O_CREAT),
                          .mode = found ? found->mode & ACCESSPERMS : options.mode,
                          .by_name = found && access == O_WRONLY};
  if (!defer(request, std::move(credit))) {
    handle_->announced = false;
    detach();
    return false;
  }
  defers_ = true;
  from_scratch_ = access == O_WRONLY;
  apply_optimistically({.size = 0, .atime_ns = found ? found->atime_ns : AttrChange::kNow});
  return true;
}

// The confirmed stamp is all zeros, which is the agent's for "not there".
Attr RemoteFile::absent_file(uint32_t mode) {
  return {.id = state_.inodes.provisional_id(),
          .mode = S_IFREG | (mode & ALLPERMS),
          .links = 1,
          .owned = true};
}

void RemoteFile::attach(const RelPath& path, const Attr& found, const OpenHandle& handle) {
  file_ = state_.files.open(found);
  file_->path = file_->foreseen_path = path;
  handle_ = file_->handles.emplace_back(std::make_shared<OpenHandle>(handle));
  outcome_ = std::make_shared<Outcome>();
  restarts_known_ = state_.writes.restarts_reported(found.id);
}

void RemoteFile::detach() {
  state_.files.release(*handle_);
  std::erase(file_->handles, handle_);
  state_.files.retire(*std::exchange(file_, nullptr));
}

RemoteFile::~RemoteFile() {
  const StateLock lock(state_);
  if (file_) detach();
}

Status RemoteFile::await_open(Lock& lock) {
  outcome_->awaited = true;
  TRY(await_changes(lock, *outcome_));
  outcome_->awaited = false;
  return {};
}

Status RemoteFile::open_to_write(Lock& lock, const RelPath& path, const Attr& found,
                                 const OpenOptions& options) {
  const int flags = options.flags & (O_ACCMODE | O_TRUNC);
  const bool write_only = (flags & O_ACCMODE) == O_WRONLY;
  const bool by_name = write_only && (options.flags & (O_TRUNC | O_APPEND)) != 0;
  const auto other = state_.files.find(found.id);
  const bool may_be_gone =
      !by_name && (options.held || (is_hot(state_, found) && !(other && other->unanswered() > 0)));
  const std::optional<RelPath> true_path = options.held && other ? other->path : path;
  attach(path, found, state_.files.new_handle(flags & O_ACCMODE));
  from_scratch_ = write_only && (flags & O_TRUNC) != 0;
  msg::Open request{
      .handle = announce(), .flags = flags, .mode = found.mode & ACCESSPERMS, .by_name = by_name};
  request.handle.held = options.held;
  file_->path = true_path;
  TRY(send_change(request, outcome_));
  if ((flags & O_TRUNC) != 0) apply_optimistically({.size = 0});
  const bool allowed = is_sure_to_allow(found, write_only ? S_IWUSR : S_IWUSR | S_IRUSR);
  if (!allowed || may_be_gone) return await_open(lock);
  // It changes nothing, so a close need not wait for it. A shell closes the file before it writes.
  if ((flags & O_TRUNC) == 0) outcome_->last_undeferred = 0;
  return {};
}

// If the file is replaced meanwhile an open can be tried again, and a read cannot. So this returns
// only once the agent holds the file, or all of it is here.
Status RemoteFile::open_to_read(Lock& lock, const RelPath& path, const Attr& found) {
  if (const auto loss = state_.writes.why_withheld(path, found))
    return WriteTracker::refuse(
        *loss, printable(path.str()) + " has lost a write, so it can be read only with exec");
  attach(path, found, state_.files.new_handle(O_RDONLY));
  if (!found.owned && (found.mode & S_IROTH) == 0) TRY(refresh_by_handle(lock));
  // The first block costs the same now as at the first read.
  std::string first_byte;
  const auto last_block = std::make_shared<std::optional<Status>>(Status());
  if (has_index_at_end(path.name())) TRY(fetch_last_block(lock, last_block));
  TRY(read_block(lock, 0, 1, first_byte));
  TRY(state_.client.wait(lock, [&] { return last_block->has_value(); }));
  TRY(Status(**last_block));
  const bool read_by_handle = handle_->announced && handle_->held_on == 0;
  if (found.size <= kPieceSize || read_by_handle) return {};
  if (!state_.blocks.has_all(found.id, found.size) && !is_whole_on_disk(lock))
    return refresh_by_handle(lock);
  state_.files.hold_open(*file_);
  return {};
}

Status RemoteFile::open_latest(Lock& lock, const RelPath& path, bool held) {
  OpenHandle handle = state_.files.new_handle(O_RDONLY);
  handle.announced = true;
  // It attaches in the callback, so as to miss nothing that the agent says next. Once the call is
  // abandoned, this object is gone.
  const auto take = [this, &files = state_.files, path, handle](Result<Attr> found, bool abandoned)
                        REQUIRES(state_.mutex) {
                          if (found && !found->is_file())
                            found = Error{EIO, "the agent opened what is not a file"};
                          if (found && !abandoned) {
                            state_.updater.apply_stat(path, found);
                            attach(path, state_.inodes.from_agent(*found), handle);
                          } else {
                            files.release(handle);
                          }
                          return found ? Status() : found.error();
                        };
  const msg::StatHandle request{.handle = {handle.number, handle.access, path, std::nullopt, held}};
  return state_.client.call(lock, request, take);
}

Status RemoteFile::create(Lock& lock, const RelPath& path, const OpenOptions& options,
                          bool must_wait) {
  const bool predictable =
      !must_wait && is_sure_to_allow(TRY(state_.look_up(lock, path.parent())), S_IWUSR | S_IXUSR);
  const Attr absent = absent_file(options.mode);
  attach(path, absent, state_.files.new_handle(options.flags & O_ACCMODE));
  from_scratch_ = (options.flags & O_ACCMODE) == O_WRONLY;
  TRY(send_change(msg::Open{.handle = announce(), .flags = options.flags, .mode = options.mode},
                  outcome_));
  apply_optimistically({.atime_ns = AttrChange::kNow, .mtime_ns = AttrChange::kNow});
  if (predictable) state_.inodes.add_pending_name(path, absent.id);
  file_->may_change_id = !predictable;
  return predictable ? Status() : await_open(lock);
}

template <class Request>
RemoteFile::PendingChange RemoteFile::describe(const Request& request,
                                               const std::shared_ptr<Outcome>& outcome) {
  PendingChange change{state_, file_, handle_, outcome, request.handle.path};
  if constexpr (std::is_same_v<Request, msg::Open>) {
    change.opens = true;
    change.creates = (request.flags & O_CREAT) != 0;
    change.empties = (request.flags & O_TRUNC) != 0;
    change.changes_content = change.creates || change.empties;
  } else {
    const bool writes = request.kind == msg::FileOp::Kind::kWrite;
    change.empties = request.change.size == 0U;
    change.changes_content = request.kind != msg::FileOp::Kind::kChange || request.change.size;
    change.overwrites = writes && request.offset < attr().size;
    if (const size_t last = request.data.find_last_not_of('\0'); last != std::string::npos)
      change.nonzero_from_end = request.data.size() - last;
    if (writes) change.end = request.offset + request.data.size();
  }
  return change;
}

void RemoteFile::count_change(Outcome& outcome) {
  state_.inodes.pending(file_->id);  // callers see the overlay until the last answer
  ++outcome.sent;
  ++file_->sent;
}

template <class Request>
Status RemoteFile::send_change(Request request, const std::shared_ptr<Outcome>& outcome,
                               Permit credit) {
  PendingChange change = describe(request, outcome);
  TRY(state_.client.send(std::move(request), std::move(change), std::move(credit)));
  count_change(*outcome);
  outcome->last_undeferred = outcome->sent;
  return {};
}

template <class Request>
bool RemoteFile::defer(const Request& request, Permit credit) {
  PendingChange change = describe(request, outcome_);
  change.deferred = true;
  msg::Deferred deferred;
  if constexpr (std::is_same_v<Request, msg::Open>)
    deferred.open = request;
  else
    deferred.file_op = request;
  if (!state_.behind->defer(std::move(deferred), file_, std::move(credit), std::move(change)))
    return false;
  count_change(*outcome_);
  return true;
}

Result<bool> RemoteFile::defer_or_settle(Lock& lock, const msg::FileOp& request) {
  if (state_.behind == nullptr) return false;
  const auto may_defer = [&]() REQUIRES(state_.mutex) {
    const uint64_t end = request.change.size.value_or(request.offset + request.data.size());
    return defers_ && request.kind != msg::FileOp::Kind::kAppend && !request.change.xattr &&
           std::max(end, attr().size) <= WriteBehind::kLargestFile && !outcome_->for_close &&
           state_.behind->can_foresee(*file_);
  };
  if (may_defer()) {
    const Result<Permit> credit = state_.behind->prepare(lock, request.data.size());
    if (!credit) return outcome_unknown(credit.error());
    msg::FileOp current = request;
    current.handle = announce();
    if (may_defer() && defer(current, *credit)) return true;
  }
  const Status settled = state_.behind->settle(lock, *file_);
  if (!settled) return outcome_unknown(settled.error());
  return false;
}

Status RemoteFile::send_data(std::optional<uint64_t> offset, std::string_view data) {
  using Kind = msg::FileOp::Kind;
  // An append stays whole, so that no other writer's bytes land inside it.
  const size_t step = offset ? kPieceSize : kMaxMessageSize / 2;
  for (size_t done = 0; done < data.size(); done += step) {
    const std::string_view part = data.substr(done, step);
    StateLock lock(state_);
    msg::FileOp request{.kind = offset ? Kind::kWrite : Kind::kAppend,
                        .offset = offset.value_or(0) + done,
                        .data = std::string(part)};
    const bool deferred = TRY(defer_or_settle(lock, request));
    uint64_t at = request.offset;
    if (!deferred) {
      Result<Permit> credit = Permit();
      if (part.size() > kSmallChange || file_->unanswered() >= kMaxChangesOutOfTurn)
        state_.client.unlocked(lock, [&] { credit = state_.link.reserve(part.size()); });
      if (!credit) return done == 0 ? credit.error() : outcome_unknown(credit.error());
      if (auto earlier = outcome_->report(outcome_->for_write)) return *earlier;
      if (!offset) at = request.offset = attr().size;
      request.handle = announce();
      TRY(send_change(std::move(request), outcome_, std::move(*credit)));
      file_->last_write = file_->sent;
    }
    const FileId& id = file_->id;
    Attr& pending = state_.inodes.pending(id);
    if (!file_->conflicted)
      state_.blocks.write(id, {state_.inodes.confirmed(id)->stamp()}, pending.size, at, part);
    pending.size = std::max(pending.size, at + part.size());
    pending.mtime_ns = pending.ctime_ns = state_.link.remote_clock_ns();
    // Programs take a file with too few blocks for one with holes.
    if (deferred) pending.blocks = (pending.size + 511) / 512;
  }
  return {};
}

Result<Attr> RemoteFile::change(const AttrChange& change) {
  StateLock lock(state_);
  if (file_->unanswered() >= kMaxUnanswered / 4) TRY(await_changes(lock, *outcome_));
  msg::FileOp request{.kind = msg::FileOp::Kind::kChange, .change = change};
  const bool deferred = TRY(defer_or_settle(lock, request));
  request.handle = announce();
  // The sandbox's filesystem may have no extended attributes, which must not fail the close.
  if (deferred || (attr().owned && handle_->access != O_RDONLY && !change.xattr)) {
    if (!deferred) TRY(send_change(request, outcome_));
    apply_optimistically(change);
  } else {
    TRY(change_and_wait(lock, request));
  }
  return state_.foreseen.as_shown(state_.inodes.view(attr(), false));
}

void RemoteFile::apply_optimistically(const AttrChange& change) {
  if (change.size) state_.blocks.truncate(file_->id, *change.size);
  foresee_change(state_.inodes.pending(file_->id), change, state_.link.remote_clock_ns());
}

// Whether there is room is the very question, so this waits for the answer.
Status RemoteFile::allocate(int mode, uint64_t offset, uint64_t length) {
  StateLock lock(state_);
  if (state_.behind != nullptr) TRY(state_.behind->settle(lock, *file_));
  return change_and_wait(lock, {.handle = announce(),
                                .kind = msg::FileOp::Kind::kAllocate,
                                .offset = offset,
                                .allocate_mode = mode,
                                .length = length});
}

// Its failure goes to the caller, and is not held against the handle.
Status RemoteFile::change_and_wait(Lock& lock, const msg::FileOp& request) {
  const auto own = std::make_shared<Outcome>(Outcome{.awaited = true});
  TRY(send_change(request, own));
  if (request.kind == msg::FileOp::Kind::kAllocate || request.change.size)
    state_.updater.invalidate(file_->id);
  return await_changes(lock, *own);
}

Status RemoteFile::await_changes(Lock& lock, const Outcome& outcome) {
  const Status waited = state_.client.wait(
      lock, [&outcome, sent = outcome.last_undeferred] { return outcome.answered >= sent; });
  if (!waited) return outcome_unknown(waited.error());
  return outcome.for_close ? *outcome.for_close : Status();
}

Status RemoteFile::flush() {
  StateLock lock(state_);
  const Status stored = await_changes(lock, *outcome_);
  if (outcome_->for_close && from_scratch_) {
    std::ignore = refresh_by_handle(lock);  // a write that fails can still change the file's times
    state_.writes.withhold(attr(), !outcome_->reported);
  }
  TRY(stored);
  // Unlike a write that failed, a restart has shown in no answer.
  if (handle_->caught_by_restart && outcome_->sent > 0) return WriteTracker::restart_error();
  return {};
}

Status RemoteFile::sync() {
  StateLock lock(state_);
  const uint64_t covered = file_->sent;
  const Status status = state_.client.call(lock, msg::Fsync{.handle = announce()});
  const FileId id = file_->id;
  const int code = status.code();
  if ((code == EIO || code == ENOSPC || code == EDQUOT) && state_.link.connection() != 0 &&
      state_.writes.unflushed(id))
    state_.writes.lost(id, file_->path, status.error());
  Status barrier =
      state_.behind != nullptr && code != EINTR ? state_.behind->check_fsync(id) : Status();
  if (auto earlier = outcome_->report(outcome_->for_sync)) return *earlier;
  TRY(std::move(barrier));
  if (!status) return outcome_->root_cause(status.error(), *handle_);
  TRY(state_.writes.report_restart(id, restarts_known_));
  if (file_->sent == covered) state_.writes.flushed(id);
  return {};
}

}  // namespace hermitfs
