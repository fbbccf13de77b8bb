#include "policy/git_checks.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "base/text.h"
#include "policy/folded_path.h"
#include "policy/git_hooks.h"
#include "policy/git_keys.h"

namespace hermitfs {
namespace {

using CheckedText = std::variant<ServedConfig, GitRefusal>;

struct ToolFile {
  std::string_view ending;  // of its path
  GitRole role;
};

constexpr ToolFile kToolFiles[] = {
    {".hg", GitRole::kSubfolder},
    {".hg/hgrc", GitRole::kMercurialConfig},
    {".hg/hgrc-not-shared", GitRole::kMercurialConfig},
    {".hg/sharedpath", GitRole::kSharedStore},
    {".jj", GitRole::kSubfolder},
    {".jj/repo", GitRole::kSharedStore},
    {".jj/repo/config.toml", GitRole::kJujutsuConfig},
    {".jj/repo/store", GitRole::kSubfolder},
    {".jj/repo/store/git_target", GitRole::kGitTarget},
    {".jj/workspace-config.toml", GitRole::kJujutsuConfig},
};

bool ends_with_names(std::string_view path, std::string_view names) {
  return path.ends_with(names) &&
         (path.size() == names.size() || path[path.size() - names.size() - 1] == '/');
}

GitRole role_of_name(std::string_view spelled) {
  using enum GitRole;
  if (spelled.size() > 24) return kNone;  // longer than any of git's names
  const std::string name = fold_case(spelled);
  if (name == "config" || name == "config.worktree") return kConfig;
  if (name == ".git") return kGitFile;
  if (name == "commondir") return kCommonDir;
  if (name == "gitdir") return kBackLink;
  if (name == "alternates") return kAlternates;
  if (name == "objects" || name == "info" || name == "hooks") return kSubfolder;
  return std::ranges::count(kGitHookNames, name) > 0 ? kHook : kNone;
}

// Where a relative path leads from `folder`, if it provably stays inside. As for a symlink, ".."
// may come only at its start, since any other name may be a link.
std::optional<RelPath> follow_git_path(RelPath folder, std::string_view relative) {
  bool climbing = true;
  for (const auto part : std::views::split(relative, '/')) {
    const std::string_view name(part.begin(), part.end());
    if (name.empty() || name == ".") continue;
    if (name == ".." && climbing && !folder.is_root()) {
      folder = folder.parent();
      continue;
    }
    // git reads only as much of a pointer as stat promised, which could cut "..x" down to "..".
    auto next = folder.child(name);
    if (!next || name.starts_with("..")) return {};
    folder = std::move(*next);
    climbing = false;
  }
  return folder;
}

std::optional<RelPath> follow_from_base(const std::string& base, std::string_view absolute) {
  if (!folder_contains(base, std::string(absolute))) return {};
  return follow_git_path({}, absolute.substr(base.size()));
}

struct GitPointer {
  RelPath target;
  std::string shown;
};

std::optional<GitPointer> resolve_git_pointer(const RelPath& folder, std::string_view text,
                                              const GitGuardOptions& options) {
  const bool absolute = text.starts_with('/');
  if (const auto target =
          absolute ? follow_from_base(options.mountpoint, text) : follow_git_path(folder, text))
    return GitPointer{*target, std::string(text)};
  const auto target = absolute ? follow_from_base(options.root_path, text) : std::nullopt;
  if (!target) return {};
  return GitPointer{*target, options.mountpoint + '/' + target->str()};
}

std::string shortened(std::string_view text) {
  constexpr size_t kMaxShown = 200;
  return printable(text.substr(0, kMaxShown)) + (text.size() > kMaxShown ? "..." : "");
}

GitRefusal leaves_the_mount(const RelPath& path, std::string_view target) {
  return {path, "", "it points to " + shortened(target) + ", which may lie outside the mount"};
}

// Checks a file that holds `prefix`, one path, and optional line ends. If `ending` is given, the
// path must end in those names, since a folder of another name would not be checked.
CheckedText check_git_pointer(const RelPath& path, std::string text, std::string_view prefix,
                              const GitGuardOptions& options, std::string_view ending = "") {
  if (!text.starts_with(prefix)) return ServedConfig{text};  // git will not follow it
  const size_t end = text.find_last_not_of("\r\n") + 1;
  const std::string target = text.substr(prefix.size(), end - prefix.size());
  const auto pointer = resolve_git_pointer(path.parent(), target, options);
  if (!pointer) return leaves_the_mount(path, target);
  if (!ending.empty() && !ends_with_names(pointer->target.str(), ending))
    return GitRefusal{path, "", "it points to " + shortened(target) + ", which is no repository"};
  return ServedConfig{text.replace(prefix.size(), target.size(), pointer->shown)};
}

CheckedText check_git_alternates(const RelPath& path, std::string_view text,
                                 const GitGuardOptions& options,
                                 const std::function<bool(const RelPath&)>& is_metadata) {
  constexpr size_t kMaxAlternates = 100;
  std::string shown;
  size_t count = 0;
  for (const auto part : std::views::split(text, '\n')) {
    const std::string_view line(part.begin(), part.end());
    if (line.empty() || line.starts_with('#')) continue;
    if (++count > kMaxAlternates) return GitRefusal{path, "", "it names over 100 folders"};
    // That folder may name alternates in turn, so it must be one whose files are checked too.
    const auto pointer = resolve_git_pointer(path.parent().parent(), line, options);
    if (line.starts_with('"') || !pointer || !is_metadata(pointer->target))
      return leaves_the_mount(path, line);
    shown += pointer->shown + '\n';
  }
  return ServedConfig{shown};
}

// A config's values are never rewritten, since git would store what it read.
bool work_tree_stays_inside(const RelPath& config, std::string_view value,
                            const GitGuardOptions& options) {
  const auto pointer = resolve_git_pointer(config.parent(), value, options);
  return pointer && pointer->shown == value;
}

CheckedText check_git_config(const RelPath& path, const std::string& text,
                             const GitGuardOptions& options) {
  ServedConfig served;
  size_t copied = 0;
  std::string key;
  bool moves_work_tree = false;
  bool shared_by_work_trees = false;
  const Status parsed = parse_git_config(text, [&](const GitSetting& setting) -> Status {
    shared_by_work_trees |= setting.section == "extensions" && setting.name == "worktreeconfig";
    if (setting.section == "core" && !setting.subsection && setting.name == "worktree" &&
        setting.value && work_tree_stays_inside(path, *setting.value, options)) {
      moves_work_tree = true;
    } else if (!is_harmless(setting)) {
      if (changes_meaning(setting)) {
        key = shortened(setting.key());
        return Error{EACCES, "refused"};
      }
      served.text.append(text, copied, setting.begin - copied);
      served.text += hide_setting(text.substr(setting.begin, setting.end - setting.begin));
      served.hidden.push_back(setting.key());
      copied = setting.end;
    }
    return {};
  });
  // With worktreeConfig, git resolves core.worktree from each work tree's folder, at any depth.
  if (parsed && moves_work_tree && shared_by_work_trees) key = "core.worktree";
  if (!key.empty())
    return GitRefusal{path, key,
                      "it sets " + key + ", which the host's git may neither obey nor do without"};
  if (!parsed) return GitRefusal{path, "", parsed.error().message};
  served.text.append(text, copied);
  return served;
}

}  // namespace

bool is_checked_git_name(std::string_view name) {
  const GitRole role = role_of_name(name);
  if (role != GitRole::kNone) return role != GitRole::kSubfolder;
  const std::string folded = fold_case(name);
  return std::ranges::any_of(kToolFiles, [&](const ToolFile& file) {
    return file.role != GitRole::kSubfolder && ends_with_names(file.ending, folded);
  });
}

bool is_config_role(GitRole role) {
  return role == GitRole::kConfig || role == GitRole::kMercurialConfig ||
         role == GitRole::kJujutsuConfig;
}

GitRole other_tools_role(const RelPath& path) {
  if (!path.str().starts_with('.') && path.str().find("/.") == std::string::npos)
    return GitRole::kNone;
  const std::string folded = fold_case(path.str());
  for (const ToolFile& file : kToolFiles)
    if (ends_with_names(folded, file.ending)) return file.role;
  return GitRole::kNone;
}

GitRole git_role(const RelPath& path, const GitGuardOptions& options) {
  const GitRole role = role_of_name(path.name());
  if (role == GitRole::kNone) return other_tools_role(path);
  const auto is_in = [&](std::string_view name) { return fold_case(path.parent().name()) == name; };
  if (role == GitRole::kAlternates && !is_in("info")) return GitRole::kNone;
  if (role == GitRole::kHook && !(options.executable && is_in("hooks"))) return GitRole::kNone;
  if (role == GitRole::kSubfolder && !options.executable && fold_case(path.name()) == "hooks")
    return GitRole::kNone;
  return role;
}

CheckedText check_git_file(const RelPath& path, std::string text, const GitGuardOptions& options,
                           const std::function<bool(const RelPath&)>& is_metadata) {
  switch (git_role(path, options)) {
    case GitRole::kConfig:
      return check_git_config(path, text, options);
    case GitRole::kMercurialConfig:
      return serve_mercurial_config(text);
    case GitRole::kJujutsuConfig:
      return serve_jujutsu_config(text);
    case GitRole::kSharedStore:
      return check_git_pointer(path, std::move(text), "", options,
                               fold_case(path.name()) == "repo" ? ".jj/repo" : ".hg");
    case GitRole::kGitFile:
      return check_git_pointer(path, std::move(text), "gitdir: ", options);
    case GitRole::kCommonDir:
    case GitRole::kGitTarget:
      return check_git_pointer(path, std::move(text), "", options);
    case GitRole::kAlternates:
      return check_git_alternates(path, text, options, is_metadata);
    case GitRole::kBackLink: {
      // A work tree may well lie outside the mount, and git would prune one whose link is refused.
      CheckedText checked = check_git_pointer(path, text, "", options);
      return std::holds_alternative<GitRefusal>(checked) ? ServedConfig{text} : checked;
    }
    default:
      return ServedConfig{text};
  }
}

}  // namespace hermitfs
