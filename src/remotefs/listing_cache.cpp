#include "remotefs/listing_cache.h"

namespace hermitfs {

size_t ListingCache::weight(const RelPath& path, const Folder& folder) {
  size_t total = weight(path.str(), {});
  for (const auto& [name, attr] : folder.entries) total += weight(name, attr);
  return total;
}

const ListingCache::Folder* ListingCache::find(const RelPath& folder) const {
  const auto found = folders_.find(folder);
  return found == folders_.end() ? nullptr : &found->second;
}

bool ListingCache::is_recent(Clock::time_point checked, Clock::time_point since) const {
  return checked >= since || (checked > expired_at_ && since - checked < kUnwatchedLife);
}

ListingCache::Entries ListingCache::store(const RelPath& folder, std::optional<Entries> entries,
                                          bool watched) {
  const auto [place, added] = folders_.try_emplace(folder);
  Folder& stored = place->second;
  if (!added) weight_ -= weight(folder, stored);
  Entries old = entries ? std::exchange(stored.entries, std::move(*entries)) : Entries();
  stored.watched = watched;
  stored.checked = Clock::now();
  weight_ += weight(folder, stored);
  return old;
}

std::optional<Attr> ListingCache::set(const RelPath& path, const std::optional<Attr>& attr) {
  const auto folder = folders_.find(path.parent());
  if (folder == folders_.end()) return std::nullopt;
  Entries& entries = folder->second.entries;
  const std::string name(path.name());
  std::optional<Attr> old;
  if (auto entry = entries.extract(name)) {
    old = std::move(entry.mapped());
    weight_ -= weight(name, *old);
  }
  if (attr) {
    entries.emplace(name, *attr);
    weight_ += weight(name, *attr);
  }
  return old;
}

void ListingCache::erase_below(const RelPath& folder) {
  auto below = folders_.lower_bound(folder);
  for (; below != folders_.end() && folder.contains(below->first); below = folders_.erase(below))
    weight_ -= weight(below->first, below->second);
}

void ListingCache::doubt_below(const RelPath& folder) {
  auto below = folders_.lower_bound(folder);
  for (; below != folders_.end() && folder.contains(below->first); ++below) {
    below->second.watched = false;
    below->second.checked = {};
  }
}

void ListingCache::expire(const RelPath& folder) {
  if (const auto found = folders_.find(folder); found != folders_.end()) found->second.checked = {};
}

}  // namespace hermitfs
