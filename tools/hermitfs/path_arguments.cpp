#include "path_arguments.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include <filesystem>

#include "base/text.h"
#include "policy/verdict.h"

namespace hermitfs {
namespace {

// Well within what one request carries.
constexpr size_t kMaxPathArguments = 60'000;

// An absolute PATH may lead through the mount or through the workspace, and need not exist.
Result<RelPath> resolve_absolute(const std::filesystem::path& path, const std::string& folder) {
  std::filesystem::path above = path;
  std::error_code missing;
  while (above.has_relative_path() && !is_directory(symlink_status(above, missing)))
    above = above.parent_path();
  const Result<MountClient> own = find_mount(folder);
  const Result<MountClient> other = find_mount(above);
  RelPath inside;
  if (own && other && own->mount.device == other->mount.device) {
    inside = other->folder;
  } else if (const auto found = find_histories(std::filesystem::weakly_canonical(above, missing));
             !own && found && !found->empty()) {
    inside = found->front().folder;
  } else {
    return usage_error(printable(path.native()) + " is outside the workspace");
  }
  for (const std::filesystem::path& name : path.lexically_relative(above))
    if (name != "." && !name.empty()) inside = TRY(inside.child(name.native()));
  return inside;
}

}  // namespace

void PathArguments::declare(Arguments& arguments, const std::string& help) {
  declare_folder(arguments);
  takes_paths_ = true;
  arguments.trailing(paths_, "Paths come last, after '--'. A relative one starts at DIR.\n" + help);
}

// A name that is gone counts too: it is most likely the file that the user wants back.
Status PathArguments::check_folder(const std::string& command) const {
  if (folder_ == ".") return {};
  const Result<Location> location = TRY(MountTable::read()).locate(folder_);
  if (location && location->mount && location->inside.is_root()) return {};
  struct stat file {};
  if (::stat(folder_.c_str(), &file) == 0 ? S_ISDIR(file.st_mode)
                                          : errno != ENOENT && errno != ENOTDIR)
    return {};
  if (!takes_paths_) return usage_error(printable(folder_) + " is not a folder");
  const std::filesystem::path path(folder_);
  const std::string above = path.parent_path();
  return usage_error(
      fmt::format("{} is not a folder. To name a path, put '--' before it: hermitfs {} {}-- {}",
                  printable(folder_), command, above.empty() ? "" : shell_word(above) + ' ',
                  shell_word(path.filename().native())));
}

Result<MountClient> PathArguments::find_mount(const std::string& command) const {
  TRY(check_folder(command));
  return hermitfs::find_mount(folder_);
}

Result<std::vector<RelPath>> PathArguments::paths(const RelPath& folder) const {
  if (paths_.size() > kMaxPathArguments)
    return usage_error("over 60,000 paths are named; name their folders");
  std::vector<RelPath> paths;
  for (const std::string& word : paths_) {
    if (word.empty()) return usage_error("a PATH is empty");
    if (word.starts_with('/')) {
      paths.push_back(
          TRY(resolve_absolute(std::filesystem::path(word).lexically_normal(), folder_)));
      continue;
    }
    std::string normal = (std::filesystem::path(folder.str()) / word / "").lexically_normal();
    if (normal.ends_with('/')) normal.pop_back();
    Result<RelPath> path = RelPath::parse(normal == "." ? "" : normal);
    if (path.code() == EINVAL) return usage_error(printable(word) + " is outside the workspace");
    if (!path) return usage_error(path.error().message);
    paths.push_back(std::move(*path));
  }
  return paths;
}

Result<std::optional<int64_t>> parse_step(const std::string& option,
                                          const std::optional<std::string>& text) {
  if (!text) return std::nullopt;
  const std::optional<uint64_t> number = parse_number(*text);
  if (number && *number <= INT64_MAX) return static_cast<int64_t>(*number);
  return usage_error(option + " takes a step's number, as `hermitfs log` shows it");
}

}  // namespace hermitfs
