#include "fs/git_folders.h"

#include "tree/folded_path.h"

namespace hermitfs {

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

void GitFolders::record(const RelPath& folder, GitShape shape) {
  if (room_ == 0) return;
  const auto [entry, added] = shapes_.try_emplace(folder);
  entry->second.add(shape);
  if (added) room_ -= std::min(room_, folder.str().size() + 96);
}

void GitFolders::copy(const RelPath& from, const RelPath& to) {
  const std::lock_guard lock(mutex_);
  std::vector<std::pair<RelPath, GitShape>> copies;
  for (auto at = shapes_.lower_bound(from); at != shapes_.end() && from.contains(at->first); ++at)
    if (auto moved = at->first.moved(from, to)) copies.emplace_back(std::move(*moved), at->second);
  for (const auto& [folder, shape] : copies) record(folder, shape);
}

bool GitFolders::holds(const RelPath& path) {
  for (RelPath entry = path; !entry.is_root(); entry = entry.parent())
    if (is_git(entry.parent())) return entry.name() != "refs" && entry.name() != "logs";
  return false;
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
  return room_ == 0 || (found != shapes_.end() && found->second.is_git());
}

}  // namespace hermitfs
