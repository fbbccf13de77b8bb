#include "remotefs/remote_tree.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdio>

#include "base/maps.h"
#include "base/text.h"
#include "remotefs/remote_events.h"
#include "remotefs/remote_file.h"
#include "remotefs/write_behind.h"

namespace hermitfs {
namespace {

// The files that are looked at after a restart. The rest still fail their fsync and their rename.
constexpr size_t kMaxCheckedAfterRestart = kMaxUnanswered / 4;

class CachedRemoteTree final : public RemoteTree {
 public:
  CachedRemoteTree(Link& link, const std::string& cache_folder, bool lists_top)
      : state_(link, cache_folder) {
    const auto apply = [this](auto event) {
      const StateLock lock(state_);
      return state_.updater.apply(std::move(event));
    };
    link.on<msg::Changes>([this](msg::Changes event) {
      const StateLock lock(state_);
      if (state_.behind != nullptr) state_.behind->note(event);
      return state_.updater.apply(std::move(event));
    });
    link.on<msg::FolderMoved>(apply);
    link.on<msg::Listing>(apply);
    link.on<msg::Events>(apply);
    link.on<msg::WatchReview>([this](const msg::WatchReview& review) {
      events_.give_back_watches(std::chrono::seconds(review.idle_seconds));
      return Status();
    });
    link.on_disconnected([this] {
      const StateLock lock(state_);
      state_.updater.lose_connection();
    });
    link.on_connected([this] { check_for_restart(); });
    link.on_connected([this] {
      const StateLock lock(state_);
      if (EventSink* sink = state_.updater.sink()) sink->review_watches();
    });
    const StateLock lock(state_);
    if (lists_top) state_.lister.refresh({});
  }

  WriteBehind& start_write_behind(ChangeJournal journal, bool defers,
                                  const std::string& copies_folder) override {
    return behind_.emplace(state_, *this, std::move(journal),
                           WriteBehind::Options{defers, copies_folder});
  }

  int64_t longest_slow_burst() override {
    const StateLock lock(state_);
    return state_.bursts.longest();
  }

  std::vector<LostWrite> lost_writes() override {
    const StateLock lock(state_);
    return state_.writes.lost_writes();
  }

  Status await_restart_checks() override {
    StateLock lock(state_);
    return state_.client.wait(lock, [this] { return restart_checks_ == 0; });
  }

  std::vector<std::string> damage() override { return state_.disk.damage(); }

  void observe(TreeObserver* observer) override {
    const StateLock lock(state_);
    state_.updater.observe(observer);
  }

  Result<Attr> stat(const RelPath& path) override {
    StateLock lock(state_);
    Attr attr = TRY(state_.look_up(lock, path));
    // A folder that is gaining a file is about to get new times, and the kernel would not be told.
    const auto& creating = state_.inodes.pending_names();
    if (const auto next = creating.upper_bound(path);
        next != creating.end() && path.contains(next->first))
      attr.watched = false;
    // Listing the mountpoint's parent must neither wait for the sandbox nor wake it.
    if (path.is_root() && state_.link.connection() != 0)
      if (const auto* root = state_.inodes.listing(path);
          root == nullptr || !state_.inodes.is_fresh(*root, Clock::now()))
        state_.lister.refresh(path);
    const auto file = state_.files.find(attr.id);
    if (!file || file->answered >= file->last_write) return state_.foreseen.as_shown(attr);
    TRY(await_answers(lock, *file, file->last_write));  // only then are its times known
    return state_.foreseen.as_shown(TRY(state_.look_up(lock, path)));
  }

  Result<std::vector<Entry>> list(const RelPath& path) override {
    StateLock lock(state_);
    if (const auto pending = state_.foreseen.find(path); pending && !TRY(*pending).is_folder())
      return os_error("list", ENOTDIR);
    std::vector<Entry> entries;
    if (!state_.foreseen.is_new(path))
      entries = entries_of(path, *TRY(state_.lister.read_folder(lock, path)));
    state_.foreseen.lay_over(path, entries);
    return entries;
  }

  Status cache_alone(const std::vector<RelPath>& folders) override {
    StateLock lock(state_);
    return state_.lister.list_alone(lock, folders);
  }

  bool is_cached(const RelPath& folder) override {
    const StateLock lock(state_);
    return state_.foreseen.is_new(folder) || fresh_listing(folder) != nullptr;
  }

  std::optional<std::vector<Entry>> list_if_cached(const RelPath& path) override {
    const StateLock lock(state_);
    std::vector<Entry> entries;
    if (!state_.foreseen.is_new(path)) {
      const InodeTable::Folder* folder = fresh_listing(path);
      if (folder == nullptr) return std::nullopt;
      entries = entries_of(path, *folder);
    }
    state_.foreseen.lay_over(path, entries);
    return entries;
  }

  std::optional<Attr> last_known(const RelPath& path) override {
    const StateLock lock(state_);
    if (const auto foreseen = state_.foreseen.find(path))
      return *foreseen ? std::optional(state_.foreseen.as_shown(**foreseen)) : std::nullopt;
    const FileId* created = find_ptr(state_.inodes.pending_names(), path);
    const auto number = created != nullptr ? *created : state_.inodes.resolve(path);
    return number ? std::optional(state_.foreseen.as_shown(state_.inodes.current(*number)))
                  : std::nullopt;
  }

  Result<std::unique_ptr<File>> open(const RelPath& path, const OpenOptions& options) override {
    auto file = std::make_unique<RemoteFile>(state_, prefetcher_);
    TRY(file->open(path, options));
    return file;
  }

  Status make(const RelPath& path, uint32_t mode) override {
    return run({.kind = Kind::kMake, .path = path, .mode = mode});
  }
  Status symlink(const RelPath& path, const std::string& target) override {
    return run({.kind = Kind::kSymlink, .path = path, .target = target});
  }
  Status link(const RelPath& existing, const RelPath& path) override {
    return run({.kind = Kind::kLink, .path = path, .from = existing});
  }
  Status unlink(const RelPath& path) override { return run({.kind = Kind::kUnlink, .path = path}); }
  Status rmdir(const RelPath& path) override { return run({.kind = Kind::kRmdir, .path = path}); }
  Status change(const RelPath& path, const AttrChange& change) override {
    return run({.kind = Kind::kChange, .path = path, .change = change});
  }

  Status rename(const RelPath& from, const RelPath& to, unsigned flags) override {
    msg::PathOp request{.kind = Kind::kRename, .path = to, .from = from, .mode = flags};
    if (TRY(defer(request))) return {};
    const WriteRecord source = TRY(write_record(from));
    if ((flags & RENAME_EXCHANGE) != 0) {
      const std::optional<Error> loss = source.loss ? source.loss : TRY(write_record(to)).loss;
      if (loss) return refuse_to_replace(to, *loss);
    }
    request.unflushed = source.unflushed;
    if (!source.loss || (flags & RENAME_NOREPLACE) != 0) return run_and_wait(request);
    request.mode |= RENAME_NOREPLACE;
    const Status moved = run_and_wait(request);
    return moved.code() == EEXIST || moved.code() == EINVAL ? refuse_to_replace(to, *source.loss)
                                                            : moved;
  }

  Result<Xattrs> xattrs(const RelPath& path) override {
    StateLock lock(state_);
    // The root's attributes are believed at any age, so they are checked by listing it.
    if (path.is_root()) TRY(state_.lister.folder(lock, path));
    const Attr attr = TRY(state_.look_up(lock, path));
    if (const Xattrs* known = state_.xattrs.find(attr.xattr_digest)) return *known;
    return state_.xattrs.fetch(lock, {.path = path});
  }

  // It costs no round trip: the agent takes requests in order, and the rename or close that follows
  // waits.
  void inherit(const RelPath& heir, const RelPath& predecessor, bool user_xattrs) override {
    const msg::PathOp request{
        .kind = Kind::kInherit, .path = heir, .from = predecessor, .mode = user_xattrs ? 1U : 0U};
    if (behind_) {
      if (defer(request).value_or(true)) return;
      // What follows may not wait, and must show the attributes.
      if (stat(predecessor).value_or({}).xattr_digest != 0)
        return void(std::ignore = run_and_wait(request));
    }
    const StateLock lock(state_);
    const auto apply = [this](Result<msg::Effects> effects) REQUIRES(state_.mutex) {
      if (effects) state_.updater.apply(std::move(*effects));
    };
    std::ignore = state_.client.send(request, apply);
  }

  Status sync_folder(const RelPath& folder) override {
    StateLock lock(state_);
    const Attr before = TRY(state_.look_up(lock, folder));
    const auto take = [this, before, folder](Status synced, bool abandoned)
                          REQUIRES(state_.mutex) -> Status {
      if (!abandoned && state_.behind != nullptr)
        TRY(state_.behind->check_fsync(before.id, folder));
      if (!synced || abandoned) return synced;
      uint64_t known = state_.writes.restarts_reported(before.id);
      TRY(state_.writes.report_restart(before.id, known));
      if (state_.writes.is_last_changed_by_us(before)) state_.writes.flushed(before.id);
      return {};
    };
    return state_.client.call(lock, msg::Fsync{.folder = folder}, take);
  }

  Result<Space> space() override {
    const StateLock lock(state_);
    return state_.updater.space();
  }

  bool watches_entries(const RelPath& folder) override {
    const StateLock lock(state_);
    const InodeTable::Folder* listing = state_.inodes.listing(folder);
    return listing != nullptr && listing->watched;
  }

  EventSource* events() override { return &events_; }

 private:
  using Kind = msg::PathOp::Kind;

  // Why a file may be unfit to take another's place.
  struct WriteRecord {
    std::optional<Error> loss;
    std::optional<msg::Unflushed> unflushed;
  };

  const InodeTable::Folder* fresh_listing(const RelPath& path) const REQUIRES(state_.mutex) {
    const InodeTable::Folder* folder = state_.inodes.listing(path);
    return folder != nullptr && state_.inodes.is_fresh(*folder, Clock::now()) ? folder : nullptr;
  }

  std::vector<Entry> entries_of(const RelPath& path, const InodeTable::Folder& folder) const
      REQUIRES(state_.mutex) {
    std::vector<Entry> entries;
    entries.reserve(folder.entries.size());
    for (const auto& [name, number] : folder.entries)
      entries.push_back(
          {name, state_.inodes.view(*state_.inodes.confirmed(number), folder.watched)});
    for (const auto& [created, id] : state_.inodes.pending_names())
      if (created.parent() == path && !folder.entries.contains(created.name()))
        entries.push_back({std::string(created.name()), state_.inodes.current(id)});
    if (entries.size() > folder.entries.size()) std::ranges::sort(entries, {}, &Entry::name);
    return entries;
  }

  Status await_answers(Lock& lock, const OpenFile& file, uint64_t count) REQUIRES(state_.mutex) {
    return state_.client.wait(lock, [&] { return file.answered >= count; });
  }

  Result<WriteRecord> write_record(const RelPath& path) {
    StateLock lock(state_);
    const FileId id = TRY(state_.look_up(lock, path)).id;
    if (const auto file = state_.files.find(id)) TRY(await_answers(lock, *file, file->sent));
    return WriteRecord{state_.writes.loss(path, id), state_.writes.unflushed(id)};
  }

  static Error refuse_to_replace(const RelPath& path, const Error& loss) {
    return WriteTracker::refuse(
        loss, printable(path.str()) + " is not replaced by a file that has lost a write");
  }

  // False once the change may be made in the ordinary way instead.
  Result<bool> defer(const msg::PathOp& request) {
    if (!behind_) return false;
    StateLock lock(state_);
    if (TRY(state_.behind->defer(lock, request))) return true;
    TRY(state_.behind->settle(lock, request));
    return false;
  }

  Status run(const msg::PathOp& request) {
    if (TRY(defer(request))) return {};
    return run_and_wait(request);
  }

  Status run_and_wait(const msg::PathOp& request) {
    StateLock lock(state_);
    if (request.kind == Kind::kUnlink || request.kind == Kind::kRename)
      state_.files.hold_open(request.path);
    const auto take = [this, request](Result<msg::Effects> effects, bool abandoned)
                          REQUIRES(state_.mutex) -> Status {
      state_.waited_for_change(request.path);
      if (request.from)
        state_.foreseen.touch(request.from->parent(), state_.link.remote_clock_ns());
      return state_.apply(request, std::move(effects), abandoned);
    };
    const Status status = state_.client.call(lock, request, take);
    return status.code() == EINTR ? outcome_unknown(status.error()) : status;
  }

  // Finds out what a restart of the sandbox has cost. Common filesystems store a file's data in
  // order, so a closed file that only grew is whole if its end is there. One that is still being
  // written could reach its end with a gap in it.
  void check_for_restart() {
    const StateLock lock(state_);
    const auto can_write = [](const auto& handle) { return handle->access != O_RDONLY; };
    size_t checked = 0;
    for (const WriteTracker::Written& written :
         state_.writes.connected(state_.link.welcome().boot_id)) {
      if (const auto file = state_.files.find(written.id);
          file && std::ranges::any_of(file->handles, can_write)) {
        state_.writes.lost(written.id, written.path, WriteTracker::restart_error());
        for (const auto& handle : file->handles) handle->caught_by_restart = can_write(handle);
      }
      if (++checked <= kMaxCheckedAfterRestart) check_after_restart(written);
    }
  }

  void check_after_restart(const WriteTracker::Written& written) REQUIRES(state_.mutex) {
    const auto check = [this, written](Result<Attr> attr) REQUIRES(state_.mutex) {
      --restart_checks_;
      if (!state_.writes.tracks(written.id)) return;
      // A rename of ours may have gone ahead of the question.
      if (const auto now = state_.writes.path_of(written.id); now && *now != written.path)
        check_after_restart({written.id, *now, written.unflushed});
      else if (attr ? state_.inodes.from_agent(*attr).id != written.id : is_gone(attr.code()))
        state_.writes.lost_by_name(written.id, written.path, WriteTracker::restart_error());
      else if (attr && attr->problem == ENODATA)
        state_.writes.lost(written.id, written.path, WriteTracker::restart_error());
    };
    const msg::Stat request{.path = written.path, .unflushed = written.unflushed};
    if (state_.client.send(request, check)) ++restart_checks_;
  }

  RemoteState state_;
  size_t restart_checks_ = 0;  // that are unanswered; guarded by the state's mutex
  RemoteEvents events_{state_};
  Prefetcher prefetcher_{state_};
  std::optional<WriteBehind> behind_;
};

}  // namespace

std::unique_ptr<RemoteTree> RemoteTree::create(Link& link, const std::string& cache_folder,
                                               bool lists_top) {
  return std::make_unique<CachedRemoteTree>(link, cache_folder, lists_top);
}

}  // namespace hermitfs
