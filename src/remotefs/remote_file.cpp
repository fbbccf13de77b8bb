#include "remotefs/remote_file.h"

#include <fcntl.h>

#include "base/text.h"

namespace hermitfs {
namespace {

// Smaller changes go ahead of those that wait for the window, up to this many for a file.
constexpr size_t kSmallChange = 16 << 10;
constexpr uint64_t kMaxChangesOutOfTurn = 8;
// A file that changed this recently may well be replaced again before the agent can open it.
constexpr std::chrono::nanoseconds kRestlessTime = 5s;

// Whether the sandbox is sure to allow what takes these of the owner's permissions. The host's
// kernel has checked them, but not for root.
bool is_sure_to_allow(const Attr& attr, uint32_t permissions) {
  return attr.owned && (attr.mode & permissions) == permissions;
}

}  // namespace

Result<std::unique_ptr<File>> RemoteFile::open(SandboxImage& image, Lister& lister,
                                               Prefetcher& prefetcher, const RelPath& path,
                                               const OpenOptions& options) {
  auto file = std::make_unique<RemoteFile>(image, lister, prefetcher);
  Lock lock(image.mutex);
  TRY(file->open_path(lock, path, options));
  return file;
}

Status RemoteFile::open_path(Lock& lock, const RelPath& path, const OpenOptions& options) {
  if (options.held && !options.expected) return open_latest(lock, path, true);
  if (const auto held = options.held ? image_.find_open(*options.expected) : nullptr)
    return open_to_write(lock, path, Attr(held->attr), options);

  const bool creates = (options.flags & O_CREAT) != 0;
  if (creates && (options.flags & O_EXCL) != 0) return create(lock, path, options, true);
  const auto found = lister_.look_up(lock, path);
  if (found.code() == ENOENT && creates) return create(lock, path, options, false);
  const Attr attr = TRY(found);
  if (attr.id != options.expected.value_or(attr.id)) return os_error("open", ESTALE);
  if (!attr.is_file()) return os_error("open", attr.is_folder() ? EISDIR : ELOOP);

  const bool reads = (options.flags & (O_ACCMODE | O_TRUNC)) == O_RDONLY;
  const Status opened =
      reads ? open_to_read(lock, path, attr) : open_to_write(lock, path, attr, options);
  if (!is_gone(opened.code()) || options.expected || (!reads && !creates)) return opened;
  detach();
  outcome_ = std::make_shared<Outcome>();
  return creates ? create(lock, path, options, true) : open_latest(lock, path, false);
}

void RemoteFile::attach(const RelPath& path, const Attr& attr, int flags) {
  attach(path, attr, OpenHandle{++image_.last_handle, flags & O_ACCMODE});
}

void RemoteFile::attach(const RelPath& path, const Attr& attr, const OpenHandle& handle) {
  auto& shared = image_.open_files[attr.id];
  if (!shared) {
    shared = std::make_shared<OpenFile>(OpenFile{attr, attr, Clock::now()});
    const auto* version = image_.contents.version(attr.id);
    if (version != nullptr && version->stamp != attr.stamp()) image_.contents.drop(attr.id);
  }
  file_ = shared;
  file_->path = path;
  handle_ = std::make_shared<OpenHandle>(handle);
  file_->handles.push_back(handle_);
  restarts_known_ = image_.writes.restarts_reported(attr.id);
}

// Whether someone in the sandbox has lately made or changed the file, and so may well replace it.
bool RemoteFile::is_restless(const Attr& attr) const {
  const int64_t lately = image_.link.remote_clock_ns() - kRestlessTime.count();
  return (attr.ctime_ns > lately && !image_.writes.is_last_changed_by_us(attr)) ||
         (attr.id.birth_ns > lately && !image_.writes.is_created_by_us(attr.id));
}

Status RemoteFile::await_open(Lock& lock) {
  outcome_->awaited = true;
  TRY(settle(lock));
  outcome_->awaited = false;
  return {};
}

Status RemoteFile::open_to_write(Lock& lock, const RelPath& path, const Attr& attr,
                                 const OpenOptions& options) {
  const int flags = options.flags & (O_ACCMODE | O_TRUNC);
  const bool write_only = (flags & O_ACCMODE) == O_WRONLY;
  const bool by_name = write_only && (options.flags & (O_TRUNC | O_APPEND)) != 0;
  const auto other = image_.find_open(attr.id);
  const bool may_be_gone =
      !by_name && (options.held || (is_restless(attr) && !(other && other->unanswered() > 0)));
  const std::optional<RelPath> true_path = options.held && other ? other->path : path;
  attach(path, attr, flags);
  from_scratch_ = write_only && (flags & O_TRUNC) != 0;
  msg::Open request{image_.announce(*file_, *handle_), flags, attr.mode & ACCESSPERMS, by_name};
  request.handle.held = options.held;
  file_->path = true_path;
  TRY(send_change(request));
  if ((flags & O_TRUNC) != 0) apply_optimistically({.size = 0});
  const bool allowed = is_sure_to_allow(attr, write_only ? S_IWUSR : S_IWUSR | S_IRUSR);
  return allowed && !may_be_gone ? Status() : await_open(lock);
}

// If the file is replaced meanwhile an open can be tried again, and a read cannot. So this returns
// only once the agent holds the file, or all of it is here.
Status RemoteFile::open_to_read(Lock& lock, const RelPath& path, const Attr& attr) {
  if (const auto loss = image_.writes.why_withheld(path, attr))
    return WriteTracker::refuse(
        *loss, printable(path.str()) + " has lost a write, so it can be read only with exec");
  attach(path, attr, O_RDONLY);
  if (!attr.owned && (attr.mode & S_IROTH) == 0) TRY(refresh_by_handle(lock));
  // The first piece costs the same now as at the first read.
  std::string first_byte;
  TRY(read_piece(lock, 0, 1, first_byte));
  const bool read_by_handle = handle_->announced && handle_->held_on == 0;
  if (attr.size <= kPieceSize || read_by_handle) return {};
  if (!image_.contents.has_all(attr.id, attr.size) && !is_whole_on_disk(lock))
    return refresh_by_handle(lock);
  image_.hold_open(*file_);
  return {};
}

Status RemoteFile::open_latest(Lock& lock, const RelPath& path, bool held) {
  const OpenHandle handle{++image_.last_handle, O_RDONLY, true};
  // It attaches at once, so as to miss nothing that the agent says next. Once the caller has given
  // up, this object is gone.
  const auto take = [this, &image = image_, path, handle](Result<Attr> attr, bool given_up) {
    if (attr && !attr->is_file()) attr = Error{EIO, "the agent opened what is not a file"};
    if (attr && !given_up) {
      image.apply(path, attr);
      attach(path, image.shown(*attr), handle);
    } else {
      image.release(handle);
    }
    return attr ? Status() : attr.error();
  };
  return image_.ask(lock, msg::StatHandle{{handle.number, handle.access, path, std::nullopt, held}},
                    take);
}

Status RemoteFile::create(Lock& lock, const RelPath& path, const OpenOptions& options,
                          bool must_wait) {
  const bool foreseeable =
      !must_wait && is_sure_to_allow(TRY(lister_.look_up(lock, path.parent())), S_IWUSR | S_IXUSR);
  const int64_t now = image_.link.remote_clock_ns();
  attach(path,
         {.id = image_.provisional_id(),
          .mode = S_IFREG | (options.mode & ALLPERMS),
          .links = 1,
          .atime_ns = now,
          .mtime_ns = now,
          .ctime_ns = now,
          .owned = true},
         options.flags);
  from_scratch_ = (options.flags & O_ACCMODE) == O_WRONLY;
  file_->latest.mtime_ns = file_->latest.ctime_ns = 0;  // the agent's stamp for "not there"
  TRY(send_change(msg::Open{image_.announce(*file_, *handle_), options.flags, options.mode}));
  if (foreseeable) {
    image_.being_created[path] = file_;
    return {};
  }
  file_->unshown = true;
  return await_open(lock);
}

RemoteFile::~RemoteFile() {
  const std::lock_guard lock(image_.mutex);
  if (file_) detach();
}

void RemoteFile::detach() {
  image_.release(*handle_);
  std::erase(file_->handles, handle_);
  image_.retire(*std::exchange(file_, nullptr));
}

template <class Request>
Status RemoteFile::send_change(const Request& request, Permit credit) {
  Sent sent{file_, handle_, outcome_, request.handle.path};
  if constexpr (std::is_same_v<Request, msg::Open>) {
    sent.opens = true;
    sent.creates = (request.flags & O_CREAT) != 0;
    sent.empties = (request.flags & O_TRUNC) != 0;
    sent.changes_content = sent.creates || sent.empties;
  } else {
    sent.empties = request.change.size == 0U;
    sent.changes_content = request.kind != msg::Modify::Kind::kChange || request.change.size;
    sent.overwrites =
        request.kind == msg::Modify::Kind::kWrite && request.offset < file_->attr.size;
    if (const size_t last = request.data.find_last_not_of('\0'); last != std::string::npos)
      sent.nonzero_from_end = request.data.size() - last;
    if (request.kind == msg::Modify::Kind::kWrite) sent.end = request.offset + request.data.size();
  }
  const auto answer = [&image = image_, sent = std::move(sent)](Result<msg::Effects> effects) {
    const std::lock_guard lock(image.mutex);
    take_answer(image, sent, std::move(effects));
    image.changed.notify_all();
  };
  TRY(image_.link.send(request, answer, {.credit = std::move(credit)}));
  ++outcome_->sent;
  ++file_->sent;
  return {};
}

// The agent says ESTALE of any file that it cannot find. If the file's creation failed, or a
// restart undid it, then that is what the caller has to know.
Error RemoteFile::root_cause(const Error& error, const Outcome& outcome, const OpenHandle& handle) {
  if (error.code != ESTALE) return error;
  if (outcome.for_close) return *outcome.for_close;
  return handle.caught_by_restart ? WriteTracker::restart_error() : error;
}

void RemoteFile::take_answer(SandboxImage& image, const Sent& sent, Result<msg::Effects> effects) {
  OpenFile& file = *sent.file;
  Outcome& outcome = *sent.outcome;
  if (!effects) effects = root_cause(effects.error(), outcome, *sent.handle);
  if (sent.opens) {
    if (effects && !effects->files.empty()) image.adopt(effects->files.front().after.id, sent.file);
    if (effects && effects->diverted)
      sent.handle->diverted.emplace(*sent.path, effects->diverted->id);
    const auto created = image.being_created.find(*sent.path);
    if (created != image.being_created.end() && created->second == sent.file)
      image.being_created.erase(created);
  }
  track(image, sent, effects);
  const bool as_foreseen = effects && !effects->diverted;
  if (effects) {
    image.apply(std::move(*effects));
  } else {
    outcome.for_write = outcome.for_sync = effects.error();
    if (!outcome.for_close) outcome.for_close = effects.error();
  }
  if (!as_foreseen) {
    if (sent.path) image.listings.expire(sent.path->parent());
    if (sent.opens && !effects) image.observer->name_changed(*sent.path);
    image.invalidate(file.attr.id);
  }
  ++outcome.answered;
  if (++file.answered == file.sent) {
    file.attr = file.latest;
    if (std::exchange(file.contested, false)) image.invalidate(file.attr.id);
    image.retire(file);
  }
}

void RemoteFile::track(SandboxImage& image, const Sent& sent, const Result<msg::Effects>& effects) {
  if (!sent.changes_content) return;
  const auto& diverted = sent.handle->diverted;
  const std::optional<RelPath> path = diverted ? diverted->first : sent.file->path;
  if (!effects) {
    const FileId id =
        diverted ? image.shown({.id = diverted->second, .mode = S_IFREG}).id : sent.file->attr.id;
    // If the sandbox has just replaced the file, the old name is still what the user knows it by.
    const bool replaced = !path && sent.file->latest.links > 0;
    if (sent.outcome->awaited) return;
    if (sent.opens && sent.path)
      image.writes.lost_by_name(id, *sent.path, effects.error());
    else
      image.writes.lost(id, replaced ? sent.path : path, effects.error());
  } else if (effects->diverted || !effects->files.empty()) {
    const Attr after =
        image.shown(effects->diverted ? *effects->diverted : effects->files.front().after);
    if (sent.empties) image.writes.emptied(after.id);
    const bool continues = path && !sent.empties && !sent.creates;
    if (const auto loss = continues ? image.writes.loss_by_name(*path) : std::nullopt)
      image.writes.lost(after.id, path, *loss);
    if (after.links > 0) image.writes.acknowledged(after, path, sent.creates);
    if (sent.overwrites) image.writes.overwritten(after.id);
    if (const uint64_t end = sent.end.value_or(after.size);
        sent.nonzero_from_end && *sent.nonzero_from_end <= end)
      image.writes.wrote_nonzero(after.id, end - *sent.nonzero_from_end);
  }
}

Status RemoteFile::write(uint64_t offset, std::string_view data) { return send_data(offset, data); }

Status RemoteFile::append(std::string_view data) { return send_data(std::nullopt, data); }

Status RemoteFile::send_data(std::optional<uint64_t> offset, std::string_view data) {
  using Kind = msg::Modify::Kind;
  // An append stays whole, so that no other writer's bytes land inside it.
  const size_t step = offset ? kPieceSize : kMaxMessageSize / 2;
  for (size_t done = 0; done < data.size(); done += step) {
    const std::string_view part = data.substr(done, step);
    Lock lock(image_.mutex);
    Permit credit;
    if (part.size() > kSmallChange || file_->unanswered() >= kMaxChangesOutOfTurn) {
      lock.unlock();
      auto reserved = image_.link.reserve(part.size());
      if (!reserved) return done == 0 ? reserved.error() : half_done(reserved.error());
      credit = std::move(*reserved);
      lock.lock();
    }
    if (auto earlier = report(outcome_->for_write)) return *earlier;

    Attr& attr = file_->attr;
    const uint64_t at = offset ? *offset + done : attr.size;
    TRY(send_change(msg::Modify{image_.announce(*file_, *handle_),
                                offset ? Kind::kWrite : Kind::kAppend, at, std::string(part)},
                    std::move(credit)));
    file_->last_write = file_->sent;
    if (!file_->contested)
      image_.contents.write(attr.id, {file_->latest.stamp()}, attr.size, at, part);
    attr.size = std::max(attr.size, at + part.size());
    attr.mtime_ns = attr.ctime_ns = image_.link.remote_clock_ns();
  }
  return {};
}

Result<Attr> RemoteFile::change(const AttrChange& change) {
  Lock lock(image_.mutex);
  if (file_->unanswered() >= kMaxUnanswered / 4) TRY(settle(lock));
  const msg::Modify request{.handle = image_.announce(*file_, *handle_),
                            .kind = msg::Modify::Kind::kChange,
                            .change = change};
  if (file_->attr.owned && handle_->access != O_RDONLY) {
    TRY(send_change(request));
    apply_optimistically(change);
  } else {
    TRY(change_and_wait(lock, request));
  }
  return image_.view(file_->attr, false);
}

void RemoteFile::apply_optimistically(const AttrChange& change) {
  Attr& attr = file_->attr;
  const int64_t now = attr.ctime_ns = image_.link.remote_clock_ns();
  if (change.size) {
    image_.contents.truncate(attr.id, *change.size);
    attr.size = *change.size;
    attr.mtime_ns = now;
  }
  if (change.mode) attr.mode = S_IFREG | (*change.mode & ALLPERMS);
  const auto at = [now](int64_t time) { return time == AttrChange::kNow ? now : time; };
  if (change.atime_ns) attr.atime_ns = at(*change.atime_ns);
  if (change.mtime_ns) attr.mtime_ns = at(*change.mtime_ns);
}

// Whether there is room is the very question, so this waits for the answer.
Status RemoteFile::allocate(int mode, uint64_t offset, uint64_t length) {
  Lock lock(image_.mutex);
  return change_and_wait(lock, {.handle = image_.announce(*file_, *handle_),
                                .kind = msg::Modify::Kind::kAllocate,
                                .offset = offset,
                                .allocate_mode = mode,
                                .length = length});
}

// Its failure goes to the caller, and is not held against the handle.
Status RemoteFile::change_and_wait(Lock& lock, const msg::Modify& request) {
  const auto own = std::make_shared<Outcome>(Outcome{.awaited = true});
  const auto shared = std::exchange(outcome_, own);
  const Status sent = send_change(request);
  outcome_ = shared;
  TRY(sent);
  if (request.kind == msg::Modify::Kind::kAllocate || request.change.size)
    image_.invalidate(file_->attr.id);
  if (const Status waited = image_.await(lock, [&] { return own->answered > 0; }); !waited)
    return half_done(waited.error());
  return own->for_close ? *own->for_close : Status();
}

Status RemoteFile::settle(Lock& lock) {
  const Status waited =
      image_.await(lock, [this, sent = outcome_->sent] { return outcome_->answered >= sent; });
  if (!waited) return half_done(waited.error());
  return outcome_->for_close ? *outcome_->for_close : Status();
}

std::optional<Error> RemoteFile::report(std::optional<Error>& failure) {
  outcome_->reported |= failure.has_value();
  return std::exchange(failure, std::nullopt);
}

Status RemoteFile::flush() {
  Lock lock(image_.mutex);
  const Status settled = settle(lock);
  if (outcome_->for_close && from_scratch_) {
    std::ignore = refresh_by_handle(lock);  // a write that fails can still change the file's times
    image_.writes.withhold(file_->attr, !outcome_->reported);
  }
  TRY(settled);
  // Unlike a write that failed, a restart has shown in no answer.
  if (handle_->caught_by_restart && outcome_->sent > 0) return WriteTracker::restart_error();
  return {};
}

Status RemoteFile::sync() {
  Lock lock(image_.mutex);
  const uint64_t covered = file_->sent;
  const auto synced = image_.link.start(msg::Persist{image_.announce(*file_, *handle_)});
  lock.unlock();
  const Permit waiting = image_.link.count_wait();
  const Status status = synced.take();
  lock.lock();
  const FileId id = file_->attr.id;
  const int code = status.code();
  if ((code == EIO || code == ENOSPC || code == EDQUOT) && image_.link.connection() != 0 &&
      image_.writes.unflushed(id))
    image_.writes.lost(id, file_->path, status.error());
  if (auto earlier = report(outcome_->for_sync)) return *earlier;
  if (!status) return root_cause(status.error(), *outcome_, *handle_);
  TRY(image_.writes.report_restart(id, restarts_known_));
  if (file_->sent == covered) image_.writes.flushed(id);
  return {};
}

}  // namespace hermitfs
