#include "base/mount_table.h"

#include <fmt/core.h>
#include <libmount/libmount.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <deque>
#include <filesystem>
#include <memory>

#include "base/text.h"

namespace hermitfs {
namespace {

constexpr int kMaxLinksFollowed = 40;

MountEntry to_mount_entry(libmnt_fs* mount) {
  const dev_t device = ::mnt_fs_get_devno(mount);
  MountEntry entry{fmt::format("{}:{}", major(device), minor(device)), ::mnt_fs_get_root(mount),
                   ::mnt_fs_get_target(mount), ::mnt_fs_get_fstype(mount)};
  if (char* owner = nullptr; ::mnt_fs_get_option(mount, "user_id", &owner, nullptr) == 0 && owner)
    entry.owner = leading_number(owner);
  return entry;
}

// getcwd() fails once the kernel has dropped the folder's name, as it does when the sandbox moves
// the folder away and back, or makes it anew. The name that it had is still the one meant.
Result<std::filesystem::path> current_folder_by_name() {
  std::error_code failure;
  std::filesystem::path folder = std::filesystem::current_path(failure);
  if (!failure) return folder;
  constexpr std::string_view kDropped = " (deleted)";
  const std::string former = std::filesystem::read_symlink("/proc/self/cwd", failure);
  if (!former.ends_with(kDropped)) return os_error("the current folder", ENOENT);
  return former.substr(0, former.size() - kDropped.size());
}

// Puts the names in `path` at the front of `pending`.
void push_names(const std::filesystem::path& path, std::deque<std::filesystem::path>& pending) {
  const std::filesystem::path names = path.relative_path();
  pending.insert(pending.begin(), names.begin(), names.end());
}

}  // namespace

Result<MountTable> MountTable::read(const char* mountinfo) {
  const std::unique_ptr<libmnt_table, void (*)(libmnt_table*)> mounts(
      ::mnt_new_table_from_file(mountinfo), ::mnt_unref_table);
  const std::unique_ptr<libmnt_iter, void (*)(libmnt_iter*)> cursor(
      ::mnt_new_iter(MNT_ITER_FORWARD), ::mnt_free_iter);
  if (!mounts || !cursor) return os_error(mountinfo);
  MountTable table;
  for (libmnt_fs* mount = nullptr; ::mnt_table_next_fs(mounts.get(), cursor.get(), &mount) == 0;)
    table.entries_.push_back(to_mount_entry(mount));
  return table;
}

const MountEntry* MountTable::at(std::string_view path) const {
  const auto found =
      std::ranges::find(entries_.rbegin(), entries_.rend(), path, &MountEntry::mountpoint);
  return found == entries_.rend() ? nullptr : &*found;
}

bool MountTable::is_in_hermitfs(const std::string& path) const {
  return std::ranges::any_of(entries_, [&](const MountEntry& entry) {
    return entry.is_hermitfs() && folder_contains(entry.mountpoint, path);
  });
}

Result<Location> MountTable::locate(const std::string& path) const {
  if (path.empty()) return Error{ENOENT, "a folder's name is empty"};
  std::deque<std::filesystem::path> pending;
  push_names(path, pending);
  if (!path.starts_with('/')) push_names(TRY(current_folder_by_name()), pending);

  std::error_code error;
  std::filesystem::path reached = "/";
  const MountEntry* mount = nullptr;
  for (int links = 0; !pending.empty();) {
    const std::filesystem::path name = std::move(pending.front());
    pending.pop_front();
    if (name.empty() || name == ".") continue;
    if (name == "..") {
      if (mount && reached == mount->mountpoint) mount = nullptr;
      reached = reached.parent_path();
      continue;
    }
    reached /= name;
    if (mount) continue;
    if (const MountEntry* entry = at(reached.native()); entry && entry->is_hermitfs()) {
      mount = entry;
      continue;
    }
    const std::filesystem::path target = std::filesystem::read_symlink(reached, error);
    if (error == std::errc::invalid_argument) continue;  // not a link
    if (error) return os_error(printable(path), error.value());
    if (++links > kMaxLinksFollowed) return os_error(printable(path), ELOOP);
    reached = target.is_absolute() ? "/" : reached.parent_path();
    push_names(target, pending);
  }

  if (!mount) return Location{reached};
  std::string inside = mount->root + reached.native().substr(mount->mountpoint.size());
  inside.erase(0, inside.find_first_not_of('/'));
  return Location{reached, *mount, TRY(RelPath::parse(inside))};
}

}  // namespace hermitfs
