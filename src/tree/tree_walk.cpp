#include "tree/tree_walk.h"

#include <dirent.h>

#include <algorithm>
#include <ranges>

#include "base/clock.h"
#include "base/text.h"

namespace hermitfs {
namespace {

Status unless_vanished(Status status) { return status.code() == ENOENT ? Status() : status; }

// Returns whether the tree is now empty. A folder so deep that its entries' paths would be too long
// is moved to the top instead, for the next call to delete.
Result<bool> delete_reachable(PinnedTree& tree) {
  bool emptied = true;
  std::vector<RelPath> folders;
  const PinnedTree::Burst burst(tree);
  TreeWalk walk(tree);
  TRY(walk.enter({}));
  while (const std::optional<TreeWalk::Item> item = TRY(walk.next())) {
    const auto& [path, attr, level] = *item;
    if (!attr.is_folder()) {
      TRY(unless_vanished(tree.unlink(path)));
      continue;
    }
    // Only rmdir tells a bind mount of the same filesystem.
    const Status removed = tree.rmdir(path);
    if (removed) continue;
    if (attr.id.device != 0 || removed.code() == EBUSY)
      return Error{EBUSY, printable(path.str()) + " is a mount point; unmount it first"};
    TRY(grant_owner_access(tree, path, attr));
    if (path.str().size() < RelPath::kMaxLength - RelPath::kMaxName) {
      TRY(unless_vanished(walk.enter(path)));
      folders.push_back(path);
      continue;
    }
    TRY(tree.rename(path, TRY(RelPath::parse(std::to_string(wall_clock_ns()))), 0));
    emptied = false;
  }
  for (const RelPath& folder : std::views::reverse(folders))
    TRY(unless_vanished(tree.rmdir(folder)));
  return emptied;
}

Status remove_folder(const std::string& path) {
  const auto tree = TRY(PinnedTree::pin(path));
  for (bool emptied = false; !emptied;) emptied = TRY(delete_reachable(*tree));
  return check_call(::rmdir(path.c_str()), "rmdir");
}

}  // namespace

Status TreeWalk::enter(const RelPath& folder) {
  Level level{folder};
  const size_t room = RelPath::kMaxLength - folder.str().size();
  bool fits = true;
  TRY(tree_.for_each_name(folder, [&](int, Entry entry) {
    fits &= entry.name.size() < room;
    if (entry.name.size() >= room) return Status();
    level.names += static_cast<char>(IFTODT(entry.attr.mode));
    level.rest.push_back(level.names.size());
    level.names.append(entry.name).push_back('\0');
    return Status();
  }));
  const auto name_at = [&](size_t start) { return level.name_at(start); };
  std::vector<size_t>& rest = level.rest;
  std::ranges::sort(rest, std::greater(), name_at);
  // A name that is replaced during the listing can come twice.
  rest.erase(std::ranges::unique(rest, {}, name_at).begin(), rest.end());
  levels_.push_back(std::move(level));
  return fits ? Status() : os_error("list", ENAMETOOLONG);
}

Result<std::optional<TreeWalk::Item>> TreeWalk::next() {
  while (!levels_.empty()) {
    Level& level = levels_.back();
    if (level.rest.empty()) {
      leave();
      continue;
    }
    RelPath path = TRY(level.folder.child(level.name_at(level.rest.back())));
    const uint32_t type = DTTOIF(level.names[level.rest.back() - 1]);
    level.rest.pop_back();
    Result<Attr> attr = tree_.stat(path);
    if (has_vanished(attr.code())) continue;
    if (!attr) {
      TRY(tree_.check_root());
      attr = Attr{.mode = type, .problem = attr.code()};
    }
    return Item{std::move(path), std::move(*attr), levels_.size() - 1};
  }
  return std::nullopt;
}

std::vector<std::filesystem::path> list_folder(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> paths;
  std::error_code failed;
  for (std::filesystem::directory_iterator entry(folder, failed), end; !failed && entry != end;
       entry.increment(failed))
    paths.push_back(entry->path());
  return paths;
}

Status make_folders(PinnedTree& tree, const RelPath& folder, uint32_t mode) {
  if (folder.is_root()) return {};
  TRY(make_folders(tree, folder.parent(), mode));
  if (Status made = tree.make(folder, S_IFDIR | mode); made.code() != EEXIST) return made;
  if (TRY(tree.stat(folder)).is_folder()) return {};
  return Error{ENOTDIR, printable(folder.str()) + " is not a folder; move it away"};
}

Status grant_owner_access(PinnedTree& tree, const RelPath& folder, const Attr& attr) {
  if ((attr.mode & S_IRWXU) == S_IRWXU) return {};
  return tree.change(folder, {.mode = (attr.mode & ALLPERMS) | S_IRWXU});
}

Status remove_tree(const std::string& path) {
  struct stat found {};
  if (::lstat(path.c_str(), &found) != 0) return unless_vanished(os_error(printable(path)));
  if (!S_ISDIR(found.st_mode)) return check_call(::unlink(path.c_str()), printable(path));
  if ((found.st_mode & S_IRWXU) != S_IRWXU) ::chmod(path.c_str(), S_IRWXU);
  return remove_folder(path).within("cannot delete " + printable(path));
}

}  // namespace hermitfs
