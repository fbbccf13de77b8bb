#include "policy/workspace_rules.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <span>

#include "base/clock.h"
#include "base/io.h"
#include "base/text.h"
#include "policy/git_config.h"
#include "policy/git_hooks.h"
#include "policy/ignore_patterns.h"

namespace hermitfs {
namespace {

// Gathers a RuleSet, and remembers each file that it looked at. It follows symlinks, as git does:
// these files are the host's, and so whatever they lead to inside the workspace is guarded too.
class RuleSetReader {
 public:
  using Path = std::filesystem::path;

  explicit RuleSetReader(Path root) : root_(std::move(root)) {}

  Result<RuleSet> read() {
    TRY(read_ignore_file());
    read_repository();
    for (const char* name :
         {".envrc", ".mcp.json", ".openclaw", "hooks", "git-hooks", ".vscode/tasks.json",
          ".claude/settings.json", ".claude/settings.local.json"})
      guard_if_linked(name, rules_.hook_paths);
    for (const char* name : {"crabbox.yaml", ".crabbox.yaml"})
      guard_if_linked(name, rules_.protected_paths);
    return std::move(rules_);
  }

  std::vector<WorkspaceRules::InputFile> take_inputs() { return std::move(inputs_); }

 private:
  static constexpr int kMaxIncludeDepth = 10;  // git's own limit

  static Path from_environment(const char* name, const Path& otherwise) {
    const char* value = std::getenv(name);
    return value != nullptr && *value != '\0' ? value : otherwise;
  }

  static Path expanded(std::string_view value, const Path& base) {
    return value.starts_with("~/") ? from_environment("HOME", "/") / value.substr(2) : base / value;
  }

  Result<std::string> read_input(const Path& path, size_t limit) {
    inputs_.push_back(WorkspaceRules::InputFile::of(path));
    const UniqueFd fd =
        TRY(own_fd(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC), "cannot open it"));
    return read_all(fd.get(), limit);
  }

  Status read_ignore_file() {
    const Path file = root_ / ".hermitignore";
    auto text = read_input(file, IgnorePatterns::kMaxText);
    std::error_code ignored;
    const bool linked = std::filesystem::is_symlink(file, ignored);
    if (text.code() == ENOENT && !linked) return {};
    rules_.ignore_text = TRY(std::move(text).within(printable(file.native())));
    if (linked) guard(file, rules_.protected_paths);
    return {};
  }

  // The workspace may be a folder inside its repository, or not yet be in one.
  void read_repository() {
    top_ = root_;
    std::error_code ignored;
    for (Path folder = root_; folder.has_relative_path(); folder = folder.parent_path()) {
      if (!std::filesystem::exists(folder / ".git", ignored)) continue;
      top_ = folder;
      break;
    }
    if (top_ != root_) inputs_.push_back(WorkspaceRules::InputFile::of(root_ / ".git"));
    const Path git = follow(top_ / ".git", "gitdir: ", top_ / ".git");
    const Path common = follow(git / "commondir", "", git);
    const Path home = from_environment("HOME", "/");
    for (const Path& config : {from_environment("GIT_CONFIG_SYSTEM", "/etc/gitconfig"),
                               from_environment("XDG_CONFIG_HOME", home / ".config") / "git/config",
                               from_environment("GIT_CONFIG_GLOBAL", home / ".gitconfig"),
                               common / "config", git / "config.worktree"})
      read_config(config, 0);
    guard_hooks(common / "hooks");
  }

  // Where a file such as `.git` or `commondir` points.
  Path follow(const Path& file, std::string_view prefix, const Path& otherwise) {
    const auto text = read_input(file, RelPath::kMaxLength);
    if (!text || !text->starts_with(prefix)) return otherwise;
    const std::string_view target = std::string_view(*text).substr(prefix.size());
    return file.parent_path() / target.substr(0, target.find_first_of("\r\n"));
  }

  // Every include is followed and every hooksPath counts, whichever of them git would choose.
  void read_config(const Path& file, int depth) {
    const bool seen =
        std::ranges::count(inputs_, file.native(), &WorkspaceRules::InputFile::path) > 0;
    if (seen || depth > kMaxIncludeDepth) return;
    guard(file, rules_.protected_paths);
    const auto text = read_input(file, kMaxGitConfigSize);
    if (!text) return;
    // git runs nothing from a config that it cannot parse.
    std::ignore = parse_git_config(*text, [&](const GitSetting& setting) -> Status {
      if (!setting.value || setting.value->empty()) return {};
      if (setting.section == "core" && setting.name == "hookspath")
        guard_hooks(expanded(*setting.value, top_));
      if ((setting.section == "include" || setting.section == "includeif") &&
          setting.name == "path")
        read_config(expanded(*setting.value, file.parent_path()), depth + 1);
      return {};
    });
  }

  void guard_hooks(Path folder) {
    if (!folder.has_filename()) folder = folder.parent_path();
    inputs_.push_back(WorkspaceRules::InputFile::of(folder));
    guard(folder, rules_.hook_paths);
    // Husky's hooks, in .husky/_, run the scripts in the folder above.
    if (folder.filename() == "_") guard(folder.parent_path(), rules_.hook_paths);
    // A hook may be a symlink to a script elsewhere, or lie in the root, which is never held.
    for (const std::string_view hook : kGitHookNames) guard(folder / hook, rules_.hook_paths);
  }

  // If the host has made a guarded name or its folder a symlink, the link's target is guarded too.
  void guard_if_linked(const Path& name, std::vector<RelPath>& guarded) {
    Path path = root_;
    for (const Path& part : name) {
      path /= part;
      const auto& input = inputs_.emplace_back(WorkspaceRules::InputFile::of(path));
      if (input.link_inode != 0) {
        std::error_code ignored;
        path = path.parent_path() / std::filesystem::read_symlink(path, ignored);
        guard(part == name.filename() ? path : path / name.filename(), guarded);
      }
      if (input.inode == 0) return;
    }
  }

  // Adds `path`, as spelled and as resolved, if it is inside the workspace.
  void guard(const Path& path, std::vector<RelPath>& guarded) const {
    std::error_code ignored;
    const Path target = path.parent_path() / std::filesystem::read_symlink(path, ignored);
    const Path leads_to = std::filesystem::is_symlink(path, ignored) ? target : path;
    for (const Path& form :
         {path.lexically_normal(), std::filesystem::weakly_canonical(leads_to, ignored)}) {
      const auto inside = RelPath::parse(form.lexically_relative(root_));
      if (!inside || inside->is_root() || inside->names().front() == ".git") continue;
      if (std::ranges::none_of(guarded, [&](auto& known) { return known.contains(*inside); }))
        guarded.push_back(*inside);
    }
  }

  const Path root_;
  Path top_;  // of the work tree, where git runs hooks
  RuleSet rules_;
  std::vector<WorkspaceRules::InputFile> inputs_;
};

}  // namespace

WorkspaceRules::InputFile WorkspaceRules::InputFile::of(std::string path) {
  const int64_t now = wall_clock_ns();
  struct stat found {};
  if (::lstat(path.c_str(), &found) != 0) return {std::move(path)};
  const uint64_t link = S_ISLNK(found.st_mode) ? found.st_ino : 0;
  if (link != 0 && ::stat(path.c_str(), &found) != 0) return {std::move(path), link};
  // A repository's own folder changes with every git command, and no rule depends on its listing.
  if (S_ISDIR(found.st_mode) && path.ends_with("/.git"))
    return {std::move(path), link, found.st_ino};
  const Stamp stamp{static_cast<uint64_t>(found.st_size),
                    to_ns(found.st_mtim.tv_sec, found.st_mtim.tv_nsec),
                    to_ns(found.st_ctim.tv_sec, found.st_ctim.tv_nsec)};
  return {std::move(path), link, found.st_ino, stamp, stamp.is_settled(now)};
}

Result<Rules> WorkspaceRules::current() { return refreshed(SIZE_MAX); }

Result<Rules> WorkspaceRules::current_for_reading() { return refreshed(1); }

Result<Rules> WorkspaceRules::refreshed(size_t inputs_to_check) {
  const Lock lock(mutex_);
  const auto checked = std::span(inputs_).first(std::min(inputs_to_check, inputs_.size()));
  const auto unchanged = [](const InputFile& input) {
    return input.settled && InputFile::of(input.path) == input;
  };
  if (!checked.empty() && std::ranges::all_of(checked, unchanged)) return rules_;

  inputs_.clear();
  RuleSetReader reader(root_);
  RuleSet source = TRY(reader.read());
  source.root_is_home = root_is_home_;
  if (source != rules_.source()) rules_ = TRY(Rules::compile(std::move(source)));
  inputs_ = reader.take_inputs();
  return rules_;
}

}  // namespace hermitfs
