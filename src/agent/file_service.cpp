#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <map>
#include <optional>
#include <set>

#include "agent/change_feed.h"
#include "agent/deferred_checks.h"
#include "agent/services.h"
#include "base/io.h"
#include "base/worker.h"
#include "wire/file_messages.h"

namespace hermitfs {
namespace {

using Trace = Journal::Trace;

// Stands in for a deferred change's handle 0 while the change is made.
constexpr uint64_t kScratchHandle = UINT64_MAX;

Result<msg::Block> read_block(File& file, uint64_t index) {
  const int64_t now_ns = wall_clock_ns();
  const Stamp before = TRY(file.stat()).stamp();
  const uint64_t offset = index * kPieceSize;
  const size_t size = std::min(kPieceSize, before.size - std::min(before.size, offset));
  msg::Block block{
      .data = TRY(file.read(offset, size)), .settled = before.is_settled(now_ns), .index = index};
  block.attr = TRY(file.stat());
  block.consistent = block.attr.stamp() == before;
  const size_t kept = is_all_zeros(block.data) ? 0 : block.data.find_last_not_of('\0') + 1;
  block.zeros = block.data.size() - kept;
  block.data.resize(kept);
  return block;
}

// The host has it open already, perhaps under other permissions: whoever creates a read-only file
// may write to it.
Result<std::unique_ptr<File>> open_again(PinnedTree& tree, const RelPath& path,
                                         const OpenOptions& options) {
  auto file = tree.open(path, options);
  if (file.code() != EACCES || options.flags == O_RDONLY) return file;
  const Attr attr = TRY(tree.stat(path));
  if (!attr.owned || !attr.is_file() || attr.id != options.expected.value_or(attr.id)) return file;
  TRY(tree.change(path, {.mode = attr.mode | S_IRUSR | S_IWUSR}));
  file = tree.open(path, options);
  TRY(tree.change(path, {.mode = attr.mode}));
  return file;
}

// The size that the file must have afterwards, unless someone else wrote to it meanwhile.
std::optional<uint64_t> size_after(const msg::FileOp& request, uint64_t size) {
  using enum msg::FileOp::Kind;
  if (request.kind == kWrite) return std::max(size, request.offset + request.data.size());
  if (request.kind == kAppend) return size + request.data.size();
  if (request.kind == kChange) return request.change.size.value_or(size);
  return std::nullopt;
}

Status modify_file(File& file, const msg::FileOp& request) {
  switch (request.kind) {
    using enum msg::FileOp::Kind;
    case kWrite:
      return file.write(request.offset, request.data);
    case kAppend:
      return file.append(request.data);
    case kChange:
      TRY(file.change(request.change));
      return {};
    case kAllocate:
      return file.allocate(request.allocate_mode, request.offset, request.length);
  }
  return Error{EPROTO, "an unknown change to a file"};
}

// Whether it would fail if it were made a second time.
bool is_unrepeatable(const AttrChange& change) {
  return change.xattr && (!change.xattr->value || change.xattr->flags != 0);
}

class FileService final : public Service {
 public:
  explicit FileService(Agent& agent) : agent_(agent) {
    Server& server = agent.server();
    server.handle<msg::List>(in_order(&FileService::list));
    server.handle<msg::Watch>(in_order(&FileService::watch));
    server.handle<msg::Unwatch>(in_order(&FileService::unwatch));
    server.handle<msg::Stat>(in_order(&FileService::stat));
    server.handle<msg::StatHandle>(in_order(&FileService::stat_handle));
    server.handle<msg::GetXattrs>(in_order(&FileService::xattrs));
    server.handle<msg::Read>(in_order(&FileService::read));
    server.handle<msg::Seek>(in_order(&FileService::seek));
    server.handle<msg::Prefetch>(in_order(&FileService::fetch));
    server.handle<msg::Release>(in_order(&FileService::release));
    server.handle<msg::Deferred>(in_order(&FileService::deferred));
    server.handle_later<msg::Fsync>(
        [this](const auto& request, const auto& respond) { fsync(request, respond); });
    server.handle<msg::Open>(
        in_order(&FileService::open), in_order(&FileService::reopen<msg::Open>),
        [this](const msg::Open& request) {
          const bool exclusive = (request.flags & O_EXCL) != 0 && request.handle.path;
          return exclusive ? trace_of_making(*request.handle.path) : Trace::kNotApplied;
        });
    server.handle<msg::FileOp>(
        in_order(&FileService::file_op), in_order(&FileService::reopen<msg::FileOp>),
        [](const msg::FileOp& request) {
          const bool appends = request.kind == msg::FileOp::Kind::kAppend;
          return appends || is_unrepeatable(request.change) ? Trace::kUnclear : Trace::kNotApplied;
        });
    server.handle<msg::PathOp>(in_order(&FileService::path_op), nullptr,
                               [this](const msg::PathOp& request) { return trace_of(request); });
  }

  void root_changed() override {
    if (feed_) agent_.server().emit(msg::Changes{.lost = true});
    feed_.reset();
    handles_.clear();
    redirected_.clear();
  }

  void report_changes(const std::function<void()>& done) override {
    if (feed_) feed_->report_for_barrier();
    done();
  }

 private:
  template <class Request>
  using Member = Result<typename Request::Reply> (FileService::*)(const Request&);
  // The handler that starts up if need be, reports what others did, and then calls `member`.
  template <class Request>
  Server::Handler<Request> in_order(Member<Request> member) {
    return [this, member](const Request& request) -> Result<typename Request::Reply> {
      TRY(catch_up());
      return (this->*member)(request);
    };
  }

  Status catch_up() {
    if (!feed_) {
      const auto shared = TRY(agent_.tree());
      tree_ = TRY(shared->with_xattr_digests());
      feed_.emplace(agent_, tree_);
    }
    feed_->report();
    return {};
  }

  Result<Done> list(const msg::List& request) { return feed_->list(request); }

  Result<bool> watch(const msg::Watch& request) { return feed_->watch(request); }

  Result<Done> unwatch(const msg::Unwatch& request) {
    feed_->unwatch(request.folders);
    return {};
  }

  Result<Attr> stat(const msg::Stat& request) {
    auto found = tree_->stat(request.path);
    feed_->note_read();
    Attr attr = TRY(std::move(found));
    if (request.unflushed && !TRY(has_survived(request.path, *request.unflushed)))
      attr.problem = ENODATA;
    return attr;
  }

  Result<Attr> stat_handle(const msg::StatHandle& request) {
    return TRY(file_of(request.handle))->stat();
  }

  Result<Xattrs> xattrs(const msg::GetXattrs& request) {
    if (!request.handle) return tree_->xattrs(request.path);
    return TRY(file_of(*request.handle))->xattrs();
  }

  Result<msg::Block> read(const msg::Read& request) {
    return read_block(*TRY(file_of(request.handle)), request.index);
  }

  Result<uint64_t> seek(const msg::Seek& request) {
    return TRY(file_of(request.handle))->seek(request.offset, request.whence);
  }

  Result<std::vector<msg::Block>> fetch(const msg::Prefetch& request) {
    std::vector<msg::Block> blocks;
    size_t total = 0;
    const PinnedTree::Burst burst(*tree_);
    for (const auto& [path, index] : request.blocks) {
      const auto file = tree_->open(path, {.flags = O_RDONLY});
      if (!file) continue;
      if (index == 0) feed_->watch_links(path);
      auto block = read_block(**file, index);
      if (!block) continue;
      total += block->data.size();
      blocks.push_back(std::move(*block));
      if (total > 3 * kPieceSize) break;  // they have grown since the host saw them
    }
    return blocks;
  }

  Result<msg::Effects> open(const msg::Open& request) {
    const msg::Handle& handle = request.handle;
    if (!handle.path) return Error{EPROTO, "an open without a path"};
    const auto before = tree_->stat(*handle.path);
    auto opened = tree_->open(*handle.path, {request.flags, request.mode, handle.id, handle.held});
    const bool redirected = request.by_name && is_gone(opened.code());
    if (redirected) opened = tree_->open(*handle.path, {request.flags | O_CREAT, request.mode});
    if (!opened) {
      handles_.emplace(handle.number, opened.error());
      return opened.error();
    }
    const std::shared_ptr<File> file = std::move(*opened);
    handles_.emplace(handle.number, file);
    feed_->watch_links(*handle.path);
    if (redirected) {
      redirected_.insert(handle.number);
      return redirected_effects(*file);
    }

    msg::Effects effects;
    effects.files.push_back({before ? before->stamp() : Stamp{}, TRY(file->stat())});
    feed_->report_with_effects({*handle.path, handle.path->parent()}, effects);
    return effects;
  }

  Result<msg::Effects> file_op(const msg::FileOp& request) {
    const auto file = TRY(file_of(request.handle));
    const Stamp before = TRY(file->stat()).stamp();
    TRY(modify_file(*file, request));
    if (request.handle.redirected || redirected_.contains(request.handle.number))
      return redirected_effects(*file);

    msg::Effects effects;
    auto& step = effects.files.emplace_back(before, TRY(file->stat()));
    if (size_after(request, before.size) != step.after.size) step.before.reset();
    feed_->report_with_effects({}, effects);
    return effects;
  }

  Result<msg::Effects> path_op(const msg::PathOp& request) {
    std::vector<RelPath> paths;
    std::vector<std::pair<UniqueFd, Stamp>> involved;
    for (const auto& path : {std::optional(request.path), request.from}) {
      if (!path) continue;
      paths.insert(paths.end(), {*path, path->parent()});
      auto fd = tree_->open_fd(*path, O_PATH);
      const auto attr = fd ? tree_->stat_fd(fd->get()) : fd.error();
      if (attr && !attr->is_folder()) involved.emplace_back(std::move(*fd), attr->stamp());
    }
    TRY(apply(request));

    msg::Effects effects;
    for (const auto& [fd, before] : involved) {
      const auto after = tree_->stat_fd(fd.get());
      if (!after) continue;
      effects.files.push_back({before, *after});
      if (after->size != before.size) effects.files.back().before.reset();
    }
    std::optional<Watcher::Move> rename;
    if (request.kind == msg::PathOp::Kind::kRename && request.from)
      rename.emplace(*request.from, request.path);
    feed_->report_with_effects(paths, effects, rename);
    if (request.kind == msg::PathOp::Kind::kMake && S_ISDIR(request.mode))
      effects.made = feed_->list_empty(request.path);
    return effects;
  }

  Result<msg::DeferredOutcome> deferred(const msg::Deferred& request) {
    msg::Deferred change = request;
    msg::Handle* const handle = change.handle();
    if (handle != nullptr && handle->number == 0) {
      handle->number = kScratchHandle;
      if (change.open) change.open->by_name = true;  // nobody is left to read the old file
    }
    msg::DeferredOutcome outcome;
    TRY(agent_.server().fenced([&]() -> Status {
      if (!ledger_ || ledger_->journal() != change.journal)
        ledger_.emplace(TRY(ChangeLedger::open(agent_.state_folder(), change.journal)));
      outcome = TRY(ledger_->once(change.serial, [&](bool resumed) {
        msg::DeferredOutcome made;
        made.refusal = make_deferred(change, resumed, made).code();
        return made;
      }));
      return {};
    }));
    if (change.open && outcome.refusal != 0)
      handles_.emplace(handle->number, Error{EIO, "the file's opening was refused"});
    std::ignore = release({.number = kScratchHandle});
    return outcome;
  }

  Status make_deferred(msg::Deferred& change, bool resumed, msg::DeferredOutcome& outcome) {
    TRY(resolve_expectations(*ledger_, change));
    if (change.file_op) {
      const auto file = TRY(file_of(change.file_op->handle));
      TRY(check_deferred(*file, change, resumed));
      Result<msg::Effects> effects = file_op(*change.file_op);
      if (const auto after =
              effects && !effects->files.empty() ? effects->files[0].after : file->stat())
        outcome.left = msg::Seen::of(*after);
      outcome.effects = TRY(std::move(effects));
      return {};
    }
    outcome.left = TRY(check_deferred(*tree_, change, resumed));
    if (outcome.left) return {};
    Result<msg::Effects> effects = change.open ? open(*change.open) : path_op(*change.path_op);
    if (effects.code() == EINVAL && change.path_op && change.from()) {
      change.path_op->mode &= ~RENAME_NOREPLACE;  // which not every filesystem knows
      effects = path_op(*change.path_op);
    }
    const msg::Effects& made = outcome.effects.emplace(TRY(std::move(effects)));
    // The source of a link or a rename is the last of the files.
    Result<Attr> left = made.redirected      ? *made.redirected
                        : made.files.empty() ? tree_->stat(change.path())
                        : change.from() && change.path_op->kind != msg::PathOp::Kind::kInherit
                            ? made.files.back().after
                            : made.files.front().after;
    outcome.left = left ? msg::Seen::of(*left) : change.target.seen;
    return {};
  }

  Result<Done> release(const msg::Release& request) {
    const auto held = handles_.find(request.number);
    if (held == handles_.end()) return {};
    msg::Effects effects;
    if (const auto attr = held->second ? (*held->second)->stat() : held->second.error())
      effects.files.push_back({.after = *attr});
    handles_.erase(held);
    redirected_.erase(request.number);
    // Closing counts as a write to inotify. The host has heard of all that we really wrote.
    feed_->report_with_effects({}, effects);
    if (!effects.changes.empty())
      agent_.server().emit_batched(msg::Changes{std::move(effects.changes)});
    return {};
  }

  void fsync(const msg::Fsync& request, const Server::Respond<Done>& respond) {
    if (const Status ready = catch_up(); !ready) return respond(ready);
    if (!request.handle)
      return fsync_worker().post([=, tree = tree_] { respond(tree->sync_folder(request.folder)); });
    auto file = file_of(*request.handle);
    if (!file) return respond(file.error());
    fsync_worker().post([respond, file = std::move(*file)]() mutable {
      const Status synced = std::exchange(file, nullptr)->sync();
      respond(synced);
    });
  }

  // For requests that an earlier agent applied, or was killed in.
  template <class Request>
  Result<msg::Effects> reopen(const Request& request) {
    // The change is made whether or not the file can still be found.
    msg::Effects effects;
    if (const auto file = file_of(request.handle))
      effects.files.push_back({{}, TRY((*file)->stat())});
    return effects;
  }

  Trace trace_of(const msg::PathOp& request) {
    using enum msg::PathOp::Kind;
    if (is_unrepeatable(request.change)) return Trace::kUnclear;
    if (request.kind == kChange || request.kind == kInherit) return Trace::kNotApplied;
    if (request.kind == kMake || request.kind == kSymlink || request.kind == kLink)
      return trace_of_making(request.path);
    if (!catch_up() || (request.mode & RENAME_EXCHANGE) != 0) return Trace::kUnclear;
    const int vacated = tree_->stat(request.from.value_or(request.path)).code();
    return vacated == ENOENT ? Trace::kApplied
           : vacated == 0    ? Trace::kNotApplied
                             : Trace::kUnclear;
  }

  // If the name exists, there is no telling who made it.
  Trace trace_of_making(const RelPath& path) {
    return catch_up() && tree_->stat(path).code() == ENOENT ? Trace::kNotApplied : Trace::kUnclear;
  }

  Result<std::shared_ptr<File>> file_of(const msg::Handle& handle) {
    TRY(tree_->check_root());
    if (const auto held = handles_.find(handle.number); held != handles_.end()) return held->second;

    const Error gone{ESTALE, "an open file was removed or replaced in the sandbox"};
    if (!handle.path) return gone;
    auto file = open_again(*tree_, *handle.path,
                           {.flags = handle.access, .expected = handle.id, .held = handle.held});
    if (is_gone(file.code())) return gone;
    const std::shared_ptr<File> opened = TRY(std::move(file));
    handles_.emplace(handle.number, opened);
    feed_->watch_links(*handle.path);
    return opened;
  }

  Status apply(const msg::PathOp& request) {
    const RelPath& path = request.path;
    switch (request.kind) {
      using enum msg::PathOp::Kind;
      case kMake:
        return tree_->make(path, request.mode);
      case kSymlink:
        return tree_->symlink(path, request.target);
      case kLink:
        return tree_->link(request.from.value_or(path), path);
      case kUnlink:
        return tree_->unlink(path);
      case kRmdir:
        return tree_->rmdir(path);
      case kRename:
        if (request.unflushed &&
            !TRY(has_survived(request.from.value_or(path), *request.unflushed)))
          return Error{EIO, "the sandbox restarted before the file was on its disk"};
        return tree_->rename(request.from.value_or(path), path, request.mode);
      case kChange:
        return tree_->change(path, request.change);
      case kInherit:
        tree_->inherit(path, request.from.value_or(path), request.mode != 0);
        return {};
    }
    return Error{EPROTO, "an unknown change to a name"};
  }

  Result<bool> has_survived(const RelPath& path, const msg::Unflushed& written) {
    if (!boot_id_ || *boot_id_ == written.boot_id) return true;
    const Attr attr = TRY(tree_->stat(path));
    if (attr.size < written.size) return false;
    if (!written.last_nonzero) return true;
    const auto file = tree_->open(path, {.flags = O_RDONLY});
    const auto byte = file ? (*file)->read(*written.last_nonzero, 1) : file.error();
    return byte && !is_all_zeros(*byte);
  }

  // The host cannot predict what becomes of that file, so it hears of it as of anyone else's
  // change.
  Result<msg::Effects> redirected_effects(File& file) {
    feed_->report();
    return msg::Effects{.redirected = TRY(file.stat())};
  }

  Worker& fsync_worker() {
    auto* const idle = std::ranges::find_if(fsync_workers_, &Worker::idle);
    return idle == fsync_workers_.end() ? fsync_workers_.back() : *idle;
  }

  Agent& agent_;
  std::shared_ptr<PinnedTree> tree_;
  std::optional<ChangeFeed> feed_;
  // A failed Open stays until its Release, so that the writes behind it fail alike.
  std::map<uint64_t, Result<std::shared_ptr<File>>> handles_;
  std::set<uint64_t> redirected_;  // the handles for which Open::by_name took effect
  std::optional<ChangeLedger> ledger_;
  const Result<std::string> boot_id_ = read_boot_id();
  std::array<Worker, 4> fsync_workers_;  // several, so that a large file's fsync holds up no other
};

}  // namespace

std::unique_ptr<Service> make_file_service(Agent& agent) {
  return std::make_unique<FileService>(agent);
}

}  // namespace hermitfs
