#include "policy/git_folders.h"

#include <algorithm>
#include <utility>

#include "policy/folded_path.h"

namespace hermitfs {
namespace {

// Each costs time whenever a file named like git's is looked at.
constexpr size_t kMaxRedirections = 1000;

template <class Map>
bool has_key_at_or_below(const Map& map, const RelPath& path) {
  const auto first = map.lower_bound(path);
  return first != map.end() && path.contains(first->first);
}

}  // namespace

void GitFolders::saw(const RelPath& path) {
  GitShape shape;
  shape.see(path.name());
  if (!shape.empty()) saw(path.parent(), shape);
}

void GitFolders::saw(const RelPath& folder, GitShape shape) {
  if (shape.empty()) return;
  const std::lock_guard lock(mutex_);
  record(folder, shape);
}

void GitFolders::saw_way(const RelPath& path, const RelPath& destination) {
  const std::lock_guard lock(mutex_);
  if (all_suspect_) return;
  const bool is_link = destination != path;
  auto known = links_.find(path);
  if (known == links_.end()) {
    if (!is_link) return;
    known = links_.emplace(path, destination).first;
    spend(path.str().size() + destination.str().size());
  }
  if (known->second != destination) {
    left_.insert(std::exchange(known->second, destination));
    spend(destination.str().size());
  }
  // Whatever is known below a link was seen while it was a folder.
  const auto next = std::next(known);
  if (is_link &&
      (has_key_at_or_below(shapes_, path) || (next != links_.end() && path.contains(next->first))))
    all_suspect_ = true;
}

void GitFolders::record(const RelPath& folder, GitShape shape) {
  if (room_ == 0) return;
  const auto [entry, added] = shapes_.try_emplace(folder);
  entry->second.add(shape);
  if (added) spend(folder.str().size());
}

void GitFolders::spend(size_t bytes) {
  constexpr size_t kPerNode = 128;
  room_ -= std::min(room_, bytes + kPerNode);
  all_suspect_ |= room_ == 0 || left_.size() > kMaxRedirections;
}

void GitFolders::copy(const RelPath& from, const RelPath& to) {
  const std::lock_guard lock(mutex_);
  std::vector<std::pair<RelPath, GitShape>> copies;
  for (auto at = shapes_.lower_bound(from); at != shapes_.end() && from.contains(at->first); ++at)
    if (auto moved = at->first.moved(from, to)) copies.emplace_back(std::move(*moved), at->second);
  for (const auto& [folder, shape] : copies) record(folder, shape);
}

// Other links on the way, or further along it, could lead anywhere.
bool GitFolders::may_lead_to_git(const RelPath& way) const {
  for (RelPath above = way.parent(); !above.is_root(); above = above.parent())
    if (links_.contains(above)) return true;
  return has_key_at_or_below(shapes_, way) || has_key_at_or_below(links_, way);
}

GitFolders::Standing GitFolders::standing(const RelPath& path) {
  for (RelPath entry = path; !entry.is_root(); entry = entry.parent()) {
    if (!is_git(entry.parent())) continue;
    if (entry.name() == "refs" || entry.name() == "logs") break;
    return Standing::kInside;
  }
  // Only now: git's lookups may have been under way when the redirection was first seen.
  const std::lock_guard lock(mutex_);
  all_suspect_ = all_suspect_ ||
                 std::ranges::any_of(left_, [this](auto& way) { return may_lead_to_git(way); });
  return all_suspect_ ? Standing::kSuspect : Standing::kOutside;
}

bool GitFolders::is_git(const RelPath& folder) {
  if (fold_case(folder.name()) == ".git" || seen_as_git(folder)) return true;
  for (const char* name : {"objects", "refs", "HEAD", "commondir"})
    if (const auto path = folder.child(name); path && tree_.stat(*path)) saw(*path);
  return seen_as_git(folder);
}

bool GitFolders::seen_as_git(const RelPath& folder) const {
  const std::lock_guard lock(mutex_);
  const auto found = shapes_.find(folder);
  return found != shapes_.end() && found->second.is_git();
}

}  // namespace hermitfs
