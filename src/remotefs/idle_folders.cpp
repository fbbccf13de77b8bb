#include "remotefs/idle_folders.h"

#include <algorithm>

#include "remotefs/listing_walk.h"

namespace hermitfs {

std::vector<RelPath> find_idle_folders(const InodeTable& inodes, std::set<RelPath> needed,
                                       Clock::time_point since) {
  using enum ListingWalk::Next;
  using Folder = InodeTable::Folder;
  ListingWalk().run_on_folders(inodes, SIZE_MAX, [&](const RelPath& path, const Folder* listing) {
    if (listing != nullptr && listing->checked > since) needed.insert(path);
    return kEnter;
  });

  std::vector<RelPath> idle;
  const auto is_subfolder = [&](const auto& entry) {
    return inodes.confirmed(entry.second)->is_folder();
  };
  ListingWalk().run_on_folders(inodes, SIZE_MAX, [&](const RelPath& path, const Folder* listing) {
    const auto first_needed = needed.lower_bound(path);
    if (first_needed != needed.end() && path.contains(*first_needed)) return kEnter;
    if (listing != nullptr && listing->watched &&
        std::ranges::any_of(listing->entries, is_subfolder))
      idle.push_back(path);
    return kPass;
  });
  return idle;
}

}  // namespace hermitfs
