#include "base/mount_table.h"

#include <algorithm>
#include <deque>
#include <filesystem>
#include <ranges>

#include "base/io.h"
#include "base/text.h"

namespace hermitfs {
namespace {

constexpr size_t kMaxMountTableSize = 256 << 20;
constexpr int kMaxLinksFollowed = 40;

// The kernel writes a blank, tab, newline or backslash as \ooo.
std::string unescape_mount_field(const std::string& field) {
  std::string text;
  for (size_t i = 0; i < field.size(); ++i) {
    if (field[i] == '\\' && i + 3 < field.size()) {
      text += static_cast<char>(std::strtol(field.substr(i + 1, 3).c_str(), nullptr, 8));
      i += 3;
    } else {
      text += field[i];
    }
  }
  return text;
}

// ID PARENT DEVICE ROOT MOUNTPOINT FLAGS [TAG]... - TYPE SOURCE OPTIONS
std::optional<MountEntry> parse_mount_line(std::string_view line) {
  std::vector<std::string> fields;
  for (const auto field : std::views::split(line, ' '))
    fields.emplace_back(field.begin(), field.end());
  if (fields.size() < 10) return std::nullopt;
  MountEntry entry{fields[2], unescape_mount_field(fields[3]), unescape_mount_field(fields[4]),
                   fields[fields.size() - 3]};
  constexpr std::string_view kOwner = ",user_id=";
  if (const size_t at = fields.back().find(kOwner); at != std::string::npos)
    entry.owner = std::strtoul(fields.back().c_str() + at + kOwner.size(), nullptr, 10);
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

Result<MountTable> MountTable::read() {
  return parse(TRY(read_file("/proc/self/mountinfo", kMaxMountTableSize)));
}

MountTable MountTable::parse(std::string_view text) {
  MountTable table;
  for (const auto line : std::views::split(text, '\n'))
    if (auto entry = parse_mount_line({line.begin(), line.end()}))
      table.entries_.push_back(std::move(*entry));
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
