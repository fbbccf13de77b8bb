#include "overlay/staging.h"

#include <algorithm>
#include <cctype>

#include "base/interrupt.h"
#include "base/xdg.h"
#include "tree/temp_name.h"
#include "tree/tree_walk.h"

namespace hermitfs::overlay {
namespace {

constexpr size_t kRandomLetters = 6;  // of mkstemp(3)

// As rsync's ".a.c.Zx81Qa", GLib's ".goutputstream-ZX81QA" and write-file-atomic's ".a.2216581".
bool ends_at_random(std::string_view name) {
  const std::string_view tail = name.substr(name.find_last_of(".-") + 1);
  const auto is_digit = [](unsigned char letter) { return std::isdigit(letter) != 0; };
  const auto is_lower = [](unsigned char letter) { return std::islower(letter) != 0; };
  if (tail.size() + 1 >= name.size() || tail.size() < kRandomLetters) return false;
  return std::ranges::all_of(tail, is_digit) ||
         (tail.size() == kRandomLetters && !std::ranges::all_of(tail, is_lower));
}

}  // namespace

bool looks_temporary(std::string_view name, bool exclusive) {
  for (const std::string_view end : {"~", ".temp", ".swp", ".swx", ".swo", ".swpx", "___"})
    if (name.ends_with(end)) return true;
  return name.find(".tmp") != std::string_view::npos || name.starts_with("tmp") ||
         (exclusive && ends_at_random(name));
}

Result<std::unique_ptr<Staging>> Staging::open(const std::string& folder) {
  TRY(make_private_folder(folder));
  std::unique_ptr<Staging> staging(new Staging(TRY(PinnedTree::pin(folder))));
  const Lock lock(staging->mutex_);
  TreeWalk walk(staging->tree());
  TRY(walk.enter({}));
  while (const std::optional<TreeWalk::Item> item = TRY(walk.next())) {
    if (item->attr.is_folder())
      TRY(walk.enter(item->path));
    else if (is_temp_name(item->path.name()))
      TRY(staging->tree().unlink(item->path));
    else
      staging->files_.insert(item->path);
  }
  return staging;
}

bool Staging::contains(const RelPath& path) const {
  const Lock lock(mutex_);
  return files_.contains(path);
}

std::vector<RelPath> Staging::within(const RelPath& folder) const {
  const Lock lock(mutex_);
  std::vector<RelPath> found;
  for (auto at = files_.lower_bound(folder); at != files_.end() && folder.contains(*at); ++at)
    found.push_back(*at);
  return found;
}

Result<Staging::Claim> Staging::claim(const RelPath& path) {
  Lock lock(mutex_);
  if (!files_.contains(path) && !claimed_.contains(path)) return Claim();
  TRY(wait_until(released_, lock, [&]() REQUIRES(mutex_) { return !claimed_.contains(path); }));
  claimed_.insert(path);
  return Claim(this, [this, path](void*) {
    const Lock release_lock(mutex_);
    claimed_.erase(path);
    released_.notify_all();
  });
}

Status Staging::add(const RelPath& path) {
  const Lock lock(mutex_);
  TRY(make_folder(path.parent()));
  files_.insert(path);
  return {};
}

Status Staging::make_folder(const RelPath& folder) {
  if (folder.is_root()) return {};
  TRY(make_folder(folder.parent()));
  const Status made = tree_->make(folder, S_IFDIR | S_IRWXU);
  return made.code() == EEXIST ? Status() : made;
}

void Staging::forget_if_gone(const RelPath& path) {
  const Lock lock(mutex_);
  if (tree_->stat(path) || files_.erase(path) == 0) return;
  for (RelPath folder = path.parent(); !folder.is_root(); folder = folder.parent()) {
    const auto next = files_.lower_bound(folder);
    if ((next != files_.end() && folder.contains(*next)) || !tree_->rmdir(folder)) break;
  }
}

}  // namespace hermitfs::overlay
