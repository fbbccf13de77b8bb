#include "remotefs/remote_tree.h"

#include <algorithm>
#include <cstdio>

#include "base/text.h"
#include "remotefs/remote_file.h"

namespace hermitfs {
namespace {

class CachedRemoteTree final : public RemoteTree {
 public:
  CachedRemoteTree(Link& link, const std::string& cache_folder) : image_(link, cache_folder) {
    const auto apply = [this](auto event) {
      const std::lock_guard lock(image_.mutex);
      return image_.apply(std::move(event));
    };
    link.on<msg::Changes>(apply);
    link.on<msg::Listing>(apply);
    link.on_disconnected([this] {
      const std::lock_guard lock(image_.mutex);
      image_.lose_agent();
    });
    link.on_connected([this] {
      const std::lock_guard lock(image_.mutex);
      image_.check_for_restart();
    });
    const std::lock_guard lock(image_.mutex);
    lister_.refresh({});
  }

  std::vector<LostWrite> lost_writes() override {
    const std::lock_guard lock(image_.mutex);
    return image_.writes.lost_writes();
  }

  std::vector<std::string> damage() override { return image_.disk.damage(); }

  void observe(TreeObserver* observer) override {
    const std::lock_guard lock(image_.mutex);
    image_.observer = observer != nullptr ? observer : SandboxImage::nobody();
  }

  Result<Attr> stat(const RelPath& path) override {
    Lock lock(image_.mutex);
    Attr attr = TRY(lister_.look_up(lock, path));
    if (image_.is_gaining_a_file(path)) attr.watched = false;
    if (path.is_root()) refresh_root();
    const auto file = image_.find_open(attr.id);
    if (!file || file->answered >= file->last_write) return attr;
    TRY(image_.await_writes(lock, *file));
    return lister_.look_up(lock, path);
  }

  Result<std::vector<Entry>> list(const RelPath& path) override {
    Lock lock(image_.mutex);
    const ListingCache::Folder& folder = *TRY(lister_.folder(lock, path));
    std::vector<Entry> entries;
    entries.reserve(folder.entries.size());
    for (const auto& [name, attr] : folder.entries)
      entries.push_back({name, image_.view(attr, folder.watched)});
    const size_t listed = entries.size();
    for (const auto& [created, file] : image_.being_created)
      if (created.parent() == path && !folder.entries.contains(created.name()))
        entries.push_back({std::string(created.name()), file->attr});
    if (entries.size() > listed) std::ranges::sort(entries, {}, &Entry::name);
    return entries;
  }

  Result<std::unique_ptr<File>> open(const RelPath& path, const OpenOptions& options) override {
    return RemoteFile::open(image_, lister_, prefetcher_, path, options);
  }

  Status make(const RelPath& path, uint32_t mode) override {
    return alter({.kind = Kind::kMake, .path = path, .mode = mode});
  }
  Status symlink(const RelPath& path, const std::string& target) override {
    return alter({.kind = Kind::kSymlink, .path = path, .target = target});
  }
  Status link(const RelPath& existing, const RelPath& path) override {
    return alter({.kind = Kind::kLink, .path = path, .from = existing});
  }
  Status unlink(const RelPath& path) override { return alter({Kind::kUnlink, path}); }
  Status rmdir(const RelPath& path) override { return alter({Kind::kRmdir, path}); }
  Status rename(const RelPath& from, const RelPath& to, unsigned flags) override {
    msg::Alter request{.kind = Kind::kRename, .path = to, .from = from, .mode = flags};
    const Source source = TRY(examine(from));
    if ((flags & RENAME_EXCHANGE) != 0) {
      const std::optional<Error> loss = source.loss ? source.loss : TRY(examine(to)).loss;
      if (loss) return refuse_to_replace(to, *loss);
    }
    request.unflushed = source.unflushed;
    if (!source.loss || (flags & RENAME_NOREPLACE) != 0) return alter(request);
    request.mode |= RENAME_NOREPLACE;
    const Status moved = alter(request);
    return moved.code() == EEXIST || moved.code() == EINVAL ? refuse_to_replace(to, *source.loss)
                                                            : moved;
  }
  Status change(const RelPath& path, const AttrChange& change) override {
    return alter({.kind = Kind::kChange, .path = path, .change = change});
  }

  // It costs no round trip: the agent takes requests in order, and the rename or close that follows
  // waits.
  void inherit(const RelPath& heir, const RelPath& predecessor) override {
    const msg::Alter request{.kind = Kind::kInherit, .path = heir, .from = predecessor};
    std::ignore = image_.link.send(request, [this](Result<msg::Effects> effects) {
      const std::lock_guard lock(image_.mutex);
      if (effects) image_.apply(std::move(*effects));
    });
  }

  Status sync_folder(const RelPath& folder) override {
    Lock lock(image_.mutex);
    const Attr before = TRY(lister_.look_up(lock, folder));
    return image_.ask(lock, msg::Persist{.folder = folder},
                      [this, before](Status synced, bool given_up) -> Status {
                        if (!synced || given_up) return synced;
                        uint64_t known = image_.writes.restarts_reported(before.id);
                        TRY(image_.writes.report_restart(before.id, known));
                        if (image_.writes.is_last_changed_by_us(before))
                          image_.writes.flushed(before.id);
                        return {};
                      });
  }

  Result<Space> space() override {
    const std::lock_guard lock(image_.mutex);
    return image_.space;
  }

 private:
  using Lock = Lister::Lock;
  using Kind = msg::Alter::Kind;

  // What is known against a file that is about to take another's place.
  struct Source {
    std::optional<Error> loss;
    std::optional<msg::Unflushed> unflushed;
  };

  Result<Source> examine(const RelPath& path) {
    Lock lock(image_.mutex);
    const FileId id = TRY(lister_.look_up(lock, path)).id;
    if (const auto file = image_.find_open(id))
      TRY(image_.await(lock, [&file, sent = file->sent] { return file->answered >= sent; }));
    return Source{image_.writes.loss(path, id), image_.writes.unflushed(id)};
  }

  static Error refuse_to_replace(const RelPath& path, const Error& loss) {
    return WriteTracker::refuse(
        loss, printable(path.str()) + " is not replaced by a file that has lost a write");
  }

  // Listing the mountpoint's parent must neither wait for the sandbox nor wake it.
  void refresh_root() {
    const auto* root = image_.listings.find({});
    if ((root == nullptr ||
         !(root->watched || image_.listings.is_recent(root->checked, Clock::now()))) &&
        image_.link.connection() != 0)
      lister_.refresh({});
  }

  Status alter(const msg::Alter& request) {
    Lock lock(image_.mutex);
    if (request.kind == Kind::kUnlink || request.kind == Kind::kRename)
      for (const auto& [id, file] : image_.open_files)
        if (file->path == request.path) image_.hold_open(*file);

    const auto take = [this, request](Result<msg::Effects> effects, bool given_up) -> Status {
      if (!effects || effects->changes.empty())  // failed, or applied by an earlier agent
        for (const RelPath& path : {request.path, request.from.value_or(request.path)})
          image_.listings.expire(path.parent());
      if (!effects) return effects.error();
      if (request.kind == Kind::kRename) follow_rename(*request.from, request.path, request.mode);
      if (request.kind == Kind::kUnlink) image_.writes.unnamed(request.path, true);
      if (request.change.size == 0U && !effects->files.empty())
        image_.writes.emptied(image_.shown(effects->files.front().after).id);
      image_.apply(std::move(*effects), given_up);
      return {};
    };
    const Status altered = image_.ask(lock, request, take);
    return altered.code() == EINTR ? half_done(altered.error()) : altered;
  }

  void follow_rename(const RelPath& from, const RelPath& to, unsigned flags) {
    image_.writes.renamed(from, to, (flags & RENAME_EXCHANGE) != 0);
    const auto moved = [](const RelPath& path, const RelPath& old_top, const RelPath& new_top) {
      auto now = path.moved(old_top, new_top);
      return now ? std::optional(std::move(*now)) : std::nullopt;
    };
    for (const auto& [id, file] : image_.open_files) {
      std::optional<RelPath>& path = file->path;
      if (path && from.contains(*path))
        path = moved(*path, from, to);
      else if (path && to.contains(*path))
        path = (flags & RENAME_EXCHANGE) != 0 ? moved(*path, to, from) : std::nullopt;
    }
  }

  SandboxImage image_;
  Lister lister_{image_};
  Prefetcher prefetcher_{image_, lister_};
};

}  // namespace

std::unique_ptr<RemoteTree> RemoteTree::create(Link& link, const std::string& cache_folder) {
  return std::make_unique<CachedRemoteTree>(link, cache_folder);
}

}  // namespace hermitfs
