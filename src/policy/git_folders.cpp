#include "policy/git_folders.h"

#include <algorithm>
#include <utility>

#include "policy/folded_path.h"

namespace hermitfs {
namespace {

// Each redirection is checked whenever a file with one of git's names is looked up.
constexpr size_t kMaxRedirections = 1000;

template <class Map>
bool has_key_at_or_below(const Map& map, const RelPath& path) {
  const auto first = map.lower_bound(path);
  return first != map.end() && path.contains(first->first);
}

// What git reads in the folder that a `commondir` names, which needs no HEAD.
bool is_shared_by_work_trees(std::string_view name) {
  const std::string folded = fold_case(name);
  return folded == "config" || folded == "hooks" || folded == "objects";
}

}  // namespace

void GitFolders::note_entry(const RelPath& path) {
  note_shape(path.parent(), GitShape::of_name(path.name()));
}

void GitFolders::note_shape(const RelPath& folder, GitShape shape) {
  if (shape.empty()) return;
  const Lock lock(mutex_);
  record(folder, shape);
}

void GitFolders::note_destination(const RelPath& path, const RelPath& destination) {
  const Lock lock(mutex_);
  if (all_suspect_) return;
  const bool is_link = destination != path;
  auto known = links_.find(path);
  if (known == links_.end()) {
    if (!is_link) return;
    known = links_.emplace(path, destination).first;
    charge(path.str().size() + destination.str().size());
  }
  if (known->second != destination) {
    old_targets_.insert(std::exchange(known->second, destination));
    charge(destination.str().size());
  }
  // Anything known below a symlink was seen while it was a folder, so the path was redirected.
  const auto next = std::next(known);
  if (is_link &&
      (has_key_at_or_below(shapes_, path) || (next != links_.end() && path.contains(next->first))))
    all_suspect_ = true;
}

void GitFolders::record(const RelPath& folder, GitShape shape) {
  if (bytes_left_ == 0) return;
  const auto [entry, added] = shapes_.try_emplace(folder);
  entry->second.add(shape);
  if (added) charge(folder.str().size());
}

void GitFolders::charge(size_t bytes) {
  constexpr size_t kPerNode = 128;
  bytes_left_ -= std::min(bytes_left_, bytes + kPerNode);
  all_suspect_ |= bytes_left_ == 0 || old_targets_.size() > kMaxRedirections;
}

// A later rename may shorten a path that is too long to record now, so nothing may be forgotten.
RelPath GitFolders::moved(const RelPath& path, const RelPath& from, const RelPath& to) {
  const Result<RelPath> now = from.contains(path) ? path.moved(from, to) : path;
  all_suspect_ |= !now;
  return now.value_or(path);
}

void GitFolders::copy(const RelPath& from, const RelPath& to) {
  const Lock lock(mutex_);
  std::vector<std::pair<RelPath, GitShape>> copies;
  for (auto at = shapes_.lower_bound(from); at != shapes_.end() && from.contains(at->first); ++at)
    copies.emplace_back(moved(at->first, from, to), at->second);
  for (const auto& [folder, shape] : copies) record(folder, shape);
}

void GitFolders::copy_links(const RelPath& from, const RelPath& to) {
  std::vector<std::pair<RelPath, RelPath>> copies;
  Lock lock(mutex_);
  for (const RelPath& target : std::set(old_targets_)) old_targets_.insert(moved(target, from, to));
  charge(0);
  for (auto at = links_.lower_bound(from); at != links_.end() && from.contains(at->first); ++at)
    copies.emplace_back(moved(at->first, from, to), moved(at->second, from, to));
  lock.unlock();
  for (const auto& [path, destination] : copies) note_destination(path, destination);
}

// A symlink above or below `target` could lead anywhere, so it counts too.
bool GitFolders::may_lead_to_git(const RelPath& target) const {
  for (RelPath above = target.parent(); !above.is_root(); above = above.parent())
    if (links_.contains(above)) return true;
  return has_key_at_or_below(shapes_, target) || has_key_at_or_below(links_, target);
}

GitFolders::Location GitFolders::locate(const RelPath& path) {
  bool may_be_shared = false;
  for (RelPath entry = path; !entry.is_root(); entry = entry.parent()) {
    if (!is_git(entry.parent())) {
      may_be_shared |=
          is_shared_by_work_trees(entry.name()) && seen_shape(entry.parent()).is_common_folder();
      continue;
    }
    if (entry.name() == "refs" || entry.name() == "logs") break;
    return Location::kInside;
  }
  // Checked last, since git's lookups may have been under way when a redirection was first seen.
  const Lock lock(mutex_);
  for (const RelPath& target : old_targets_) all_suspect_ = all_suspect_ || may_lead_to_git(target);
  return all_suspect_ || may_be_shared ? Location::kSuspect : Location::kOutside;
}

bool GitFolders::is_git(const RelPath& folder) {
  if (fold_case(folder.name()) == ".git" || seen_shape(folder).is_git()) return true;
  for (const char* name : {"objects", "refs", "HEAD", "commondir"})
    if (const auto path = folder.child(name); path && tree_.stat(*path)) note_entry(*path);
  return seen_shape(folder).is_git();
}

GitShape GitFolders::seen_shape(const RelPath& folder) const {
  const Lock lock(mutex_);
  const auto found = shapes_.find(folder);
  return found == shapes_.end() ? GitShape() : found->second;
}

}  // namespace hermitfs
