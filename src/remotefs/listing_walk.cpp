#include "remotefs/listing_walk.h"

#include <iterator>

namespace hermitfs {
namespace {

const std::pair<const std::string, InodeTable::Number>* entry_beyond(
    const InodeTable::Folder& folder, const std::string& name, ListingWalk::Direction direction) {
  const auto& entries = folder.entries;
  if (direction == ListingWalk::Direction::kForward) {
    const auto next = entries.upper_bound(name);
    return next == entries.end() ? nullptr : &*next;
  }
  const auto next = name.empty() ? entries.end() : entries.lower_bound(name);
  return next == entries.begin() ? nullptr : &*std::prev(next);
}

}  // namespace

bool ListingWalk::run(const InodeTable& inodes, const Visit& visit) {
  for (const InodeTable::Folder* listing = inodes.listing(folder);;) {
    const auto* entry = listing != nullptr ? entry_beyond(*listing, after, direction) : nullptr;
    if (entry == nullptr) {
      if (folder.is_root()) return true;
      after = folder.name();
      folder = folder.parent();
      listing = inodes.listing(folder);
      continue;
    }
    after = entry->first;
    const Next next = visit(folder, after, *inodes.confirmed(entry->second));
    if (next == Next::kStop) return false;
    if (next == Next::kPass) continue;
    if (auto child = folder.child(after)) {
      folder = std::move(*child);
      after.clear();
      listing = inodes.listing(folder);
    }
  }
}

void ListingWalk::run_on_folders(
    const InodeTable& inodes, size_t limit,
    const std::function<Next(const RelPath&, const InodeTable::Folder*)>& visit) {
  run(inodes, [&](const RelPath& parent, const std::string& name, const Attr& attr) {
    if (limit-- == 0) return Next::kStop;
    if (!attr.is_folder()) return Next::kPass;
    const auto path = parent.child(name);
    return path ? visit(*path, inodes.listing(*path)) : Next::kPass;
  });
}

}  // namespace hermitfs
