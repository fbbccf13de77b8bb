#include "remote/remote_tree.h"

#include <algorithm>
#include <cstdio>

#include "remote/remote_file.h"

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
    const std::lock_guard lock(image_.mutex);
    lister_.refresh({});
  }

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
    return alter({.kind = Kind::kRename, .path = to, .from = from, .mode = flags});
  }
  Status change(const RelPath& path, const AttrChange& change) override {
    return alter({.kind = Kind::kChange, .path = path, .change = change});
  }

  Status sync_folder(const RelPath& folder) override {
    return image_.link.call(msg::Persist{.folder = folder});
  }

  Result<Space> space() override {
    const std::lock_guard lock(image_.mutex);
    return image_.space;
  }

 private:
  using Lock = Lister::Lock;
  using Kind = msg::Alter::Kind;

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
      image_.apply(std::move(*effects), given_up);
      return {};
    };
    const Status altered = image_.ask(lock, request, take);
    return altered.code() == EINTR ? half_done(altered.error()) : altered;
  }

  void follow_rename(const RelPath& from, const RelPath& to, unsigned flags) {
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
