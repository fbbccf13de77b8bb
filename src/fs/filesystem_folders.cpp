// Open folders, and the listings and misses that the kernel keeps.

#include <algorithm>

#include "fs/filesystem.h"

namespace hermitfs {

Result<Filesystem::NodeInfo> Filesystem::look_up_or_miss(const Name& name, pid_t caller) {
  const uint64_t changes = invalidator_.changes();
  Result<NodeInfo> info = look_up(name, caller);
  if (info.code() != ENOENT || !observed_ || !is_watched_folder(name.parent)) return info;
  // The miss is recorded before the count is read again, so a later change takes it back.
  if (!invalidator_.folders().add_miss(name) || invalidator_.changes() != changes) return info;
  return NodeInfo{.name_seconds = FolderCache::kLife.count()};
}

// A remote folder is looked up all the same, since it may be one that the kernel knows by an old
// name.
std::optional<Filesystem::NodeInfo> Filesystem::look_up_listed(const Name& name,
                                                               const Listing& listing) {
  const auto entry = std::ranges::lower_bound(listing.entries, name.name, {}, &Entry::name);
  if (entry != listing.entries.end() && entry->name == name.name &&
      invalidator_.changes() == listing.changes) {
    const Attr& attr = entry->attr;
    const bool fits = attr.is_file() ? !attr.is_hard_linked() : attr.is_folder() && !observed_;
    if (const auto path = listing.folder.child(name.name); path && fits && attr.watched)
      return describe(nodes_.enter(name, attr), *path, attr, listing.changes);
  }
  if (!observed_) return std::nullopt;
  const Result<NodeInfo> info = look_up(name);
  return info ? std::optional(*info) : std::nullopt;
}

bool Filesystem::is_watched_folder(NodeId folder) {
  const auto pinned = pin(folder);
  return pinned && !pinned->node.paths.empty() && tree_.watches_entries(pinned->node.paths.front());
}

std::unique_ptr<Filesystem::FolderHandle> Filesystem::open_folder(NodeId folder) {
  local_changes_.refresh();
  nodes_.count_open_folder(folder, 1);
  auto handle = std::make_unique<FolderHandle>();
  FolderCache& cache = invalidator_.folders();
  // A folder that is not listed yet will be watched if the one above it is.
  const auto will_be_watched = [&] {
    const auto name = nodes_.last_name(folder);
    return is_watched_folder(name ? name->parent : folder) || is_watched_folder(folder);
  };
  if (cache.is_kept(folder) || will_be_watched())
    handle->uses_cache = cache.hold(folder, handle->items);
  return handle;
}

Result<FolderCache::Items> Filesystem::read_folder(NodeId folder, FolderHandle& handle,
                                                   uint64_t offset, Listing& listing) {
  FolderCache& cache = invalidator_.folders();
  // The kernel adds each answer to its copy only afterwards, perhaps after the notice of a change.
  // It uses the copy only once it has been told the end, and by then it has added all the rest.
  if (handle.uses_cache && handle.items && (offset == 0 || offset >= handle.items->size()) &&
      !cache.is_kept(folder))
    invalidator_.drop_pages_now(folder);
  if (handle.items && offset != 0) return handle.items;

  if (handle.uses_cache) cache.begin_listing(folder);
  std::vector<FolderItem> items = TRY(list(folder, listing));
  handle.items = std::make_shared<const std::vector<FolderItem>>(std::move(items));
  if (handle.uses_cache && is_watched_folder(folder)) cache.keep_listing(folder, handle.items);
  return handle.items;
}

void Filesystem::release_folder(NodeId folder, const FolderHandle& handle) {
  if (handle.uses_cache) invalidator_.folders().release(folder);
  nodes_.count_open_folder(folder, -1);
}

void Filesystem::forget(NodeId node, uint64_t lookups) {
  nodes_.forget(node, lookups);
  if (nodes_.mode(node) == 0) invalidator_.folders().drop_listing(node);
}

}  // namespace hermitfs
