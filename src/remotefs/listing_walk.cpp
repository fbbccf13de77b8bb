#include "remotefs/listing_walk.h"

#include <algorithm>
#include <iterator>

namespace hermitfs {
namespace {

using ListedEntry = std::pair<const std::string, InodeTable::Number>;

template <class IsWanted>
const ListedEntry* entry_beyond(const InodeTable::Folder& folder, const std::string& name,
                                ListingWalk::Direction direction, const IsWanted& is_wanted) {
  const auto& entries = folder.entries;
  const auto first_of = [&](auto begin, auto end) {
    const auto found = std::find_if(begin, end, is_wanted);
    return found == end ? nullptr : &*found;
  };
  if (direction == ListingWalk::Direction::kForward)
    return first_of(entries.upper_bound(name), entries.end());
  return first_of(std::reverse_iterator(name.empty() ? entries.end() : entries.lower_bound(name)),
                  entries.rend());
}

}  // namespace

bool ListingWalk::run(const InodeTable& inodes, const Visit& visit) {
  return walk(inodes, std::nullopt, visit);
}

bool ListingWalk::walk(const InodeTable& inodes, std::optional<size_t> limit, const Visit& visit) {
  size_t seen = 0;
  const auto is_wanted = [&](const ListedEntry& entry) {
    return !limit || ++seen > *limit || InodeTable::may_be_folder(entry.second);
  };
  for (const InodeTable::Folder* listing = inodes.listing(folder);;) {
    const auto* entry =
        listing != nullptr ? entry_beyond(*listing, after, direction, is_wanted) : nullptr;
    if (limit && seen > *limit) return false;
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
  walk(inodes, limit, [&](const RelPath& parent, const std::string& name, const Attr& attr) {
    if (!attr.is_folder()) return Next::kPass;
    const auto path = parent.child(name);
    return path ? visit(*path, inodes.listing(*path)) : Next::kPass;
  });
}

}  // namespace hermitfs
