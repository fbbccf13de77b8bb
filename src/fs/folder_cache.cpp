#include "fs/folder_cache.h"

#include <utility>

#include "base/maps.h"

namespace hermitfs {

bool FolderCache::hold(NodeId folder, Items& kept) {
  const Lock lock(mutex_);
  Listing& listing = listings_[folder];
  if (std::exchange(listing.held, true)) return false;
  // A listing takes two requests, and eight of its entries take about as long as a third.
  const bool is_worth_listing =
      listing.items && listing.listed_subfolders > 2 + listing.items->size() / 8;
  if (is_worth_listing || now_() - listing.listed >= kLife) listing.items.reset();
  kept = listing.items;
  return true;
}

void FolderCache::release(NodeId folder) {
  const Lock lock(mutex_);
  Listing& listing = listings_.at(folder);
  listing.held = false;
  if (!listing.items) listings_.erase(folder);
}

void FolderCache::begin_listing(NodeId folder) {
  const Lock lock(mutex_);
  listings_.at(folder) = {.listed = now_(), .held = true};
}

void FolderCache::keep_listing(NodeId folder, Items items) {
  const Lock lock(mutex_);
  if (Listing& listing = listings_.at(folder); !listing.changed) listing.items = std::move(items);
}

bool FolderCache::is_kept(NodeId folder) const {
  const Lock lock(mutex_);
  const Listing* listing = find_ptr(listings_, folder);
  return listing != nullptr && listing->items;
}

void FolderCache::count_listed_subfolder(NodeId parent) {
  const Lock lock(mutex_);
  if (Listing* listing = find_ptr(listings_, parent)) ++listing->listed_subfolders;
}

bool FolderCache::drop_listing(NodeId folder) {
  const Lock lock(mutex_);
  Listing* listing = find_ptr(listings_, folder);
  if (listing == nullptr) return false;
  if (!listing->held) return listings_.erase(folder), false;
  *listing = {.held = true, .changed = true};
  return true;
}

bool FolderCache::add_miss(const Name& name) {
  const Lock lock(mutex_);
  // Twice the life, since the kernel starts its own count only when it has the answer.
  if (const auto now = now_(); now - misses_since_ > 2 * kLife) {
    older_misses_ = std::exchange(misses_, {});
    misses_since_ = now;
  }
  if (misses_.size() < kMaxNewMisses) misses_.insert(name);
  return misses_.contains(name);
}

bool FolderCache::take_miss(const Name& name) {
  const Lock lock(mutex_);
  return misses_.erase(name) + older_misses_.erase(name) > 0;
}

std::vector<FolderCache::Name> FolderCache::take_misses(NodeId folder) {
  const Lock lock(mutex_);
  std::vector<Name> taken;
  for (std::set<Name>* misses : {&misses_, &older_misses_})
    for (auto miss = misses->lower_bound({folder, {}});
         miss != misses->end() && miss->parent == folder; miss = misses->erase(miss))
      taken.push_back(*miss);
  return taken;
}

}  // namespace hermitfs
