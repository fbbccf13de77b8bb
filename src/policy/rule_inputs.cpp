#include "policy/rule_inputs.h"

#include <fcntl.h>

#include <algorithm>
#include <span>

#include "base/clock.h"
#include "base/io.h"
#include "policy/tree_facts.h"

namespace hermitfs {

RuleInputs::File RuleInputs::File::of(std::string path) {
  const int64_t now = wall_clock_ns();
  struct stat found {};
  if (::lstat(path.c_str(), &found) != 0) return {std::move(path)};
  const uint64_t link = S_ISLNK(found.st_mode) ? found.st_ino : 0;
  if (link != 0 && ::stat(path.c_str(), &found) != 0) return {std::move(path), link};
  // A repository's own folder changes with every git command, and no rule depends on its listing.
  if (S_ISDIR(found.st_mode) && path.ends_with("/.git"))
    return {std::move(path), link, found.st_ino};
  const Stamp stamp = stamp_from_stat(found);
  return {std::move(path), link, found.st_ino, stamp, stamp.is_settled(now)};
}

Result<std::string> RuleInputs::read(const std::filesystem::path& path, size_t limit) {
  add(path);
  const UniqueFd fd =
      TRY(own_fd(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC), "cannot open it"));
  return read_all(fd.get(), limit);
}

bool RuleInputs::has(const std::filesystem::path& path) const {
  return std::ranges::count(files_, path.native(), &File::path) > 0;
}

bool RuleInputs::are_unchanged(size_t count) const {
  return !files_.empty() &&
         std::ranges::all_of(
             std::span(files_).first(std::min(count, files_.size())),
             [](const File& file) { return file.settled && File::of(file.path) == file; });
}

void guard_path(const std::filesystem::path& root, const std::filesystem::path& path,
                std::vector<RelPath>& guarded) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const fs::path target = path.parent_path() / fs::read_symlink(path, ignored);
  const fs::path leads_to = fs::is_symlink(path, ignored) ? target : path;
  for (const fs::path& form : {path.lexically_normal(), fs::weakly_canonical(leads_to, ignored)}) {
    const auto inside = RelPath::parse(form.lexically_relative(root));
    if (!inside || inside->is_root() || std::ranges::count(inside->names(), ".git") > 0) continue;
    if (std::ranges::none_of(guarded, [&](auto& known) { return known.contains(*inside); }))
      guarded.push_back(*inside);
  }
}

}  // namespace hermitfs
