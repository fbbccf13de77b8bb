#include "policy/host_repository.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <optional>

#include "base/process.h"
#include "base/text.h"
#include "policy/git_config.h"
#include "policy/git_hooks.h"
#include "policy/tree_facts.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

// Whatever these files lead to inside the workspace is guarded, since git follows symlinks.
class RepositoryReader {
 public:
  using Path = std::filesystem::path;

  RepositoryReader(Path root, const RelPath& top, IgnoreEdits& edits)
      : root_(std::move(root)), folder_(top.is_root() ? root_ : root_ / top.str()), edits_(edits) {
    record_.top = top;
  }

  HostRepository read() {
    find_repository();
    const Path home = from_environment("HOME", "/");
    const Path user_folder = from_environment("XDG_CONFIG_HOME", home / ".config") / "git";
    for (const Path& config :
         {from_environment("GIT_CONFIG_SYSTEM", "/etc/gitconfig"), user_folder / "config",
          from_environment("GIT_CONFIG_GLOBAL", home / ".gitconfig"), common_ / "config",
          git_ / "config.worktree"})
      read_config(config, 0);
    guard_hooks(common_ / "hooks");
    result_.index_input.add(git_ / "index");
    result_.rests_on_index = !is_repository_;
    if (!is_repository_ && !record_.top.is_root()) return std::move(result_);

    record_.ignore_case =
        ignore_case_ &&
        ask_git_config("bool", "core.ignorecase", *ignore_case_).starts_with("true");
    read_tracked();
    read_files_above();
    read_excludes(common_ / "info/exclude");
    const std::string named =
        excludes_file_ ? ask_git_config("path", "core.excludesfile", *excludes_file_) : "";
    read_excludes(named.empty() ? user_folder / "ignore" : expanded(named, work_tree_));
    judge_workspace_itself();
    if (!is_complete_) result_.index_input = {};  // so that git is asked again
    std::erase_if(record_.outer_files, [](const IgnoreText& text) { return text.empty(); });
    result_.rules = std::make_shared<Repository>(std::move(record_));
    return std::move(result_);
  }

 private:
  static constexpr int kMaxIncludeDepth = 10;  // git's own limit
  static constexpr size_t kMaxTrackedBytes = 1 << 30;

  static Path from_environment(const char* name, const Path& otherwise) {
    const char* value = std::getenv(name);
    return value != nullptr && *value != '\0' ? value : otherwise;
  }

  static Path expanded(std::string_view value, const Path& base) {
    return value.starts_with("~/") ? from_environment("HOME", "/") / value.substr(2) : base / value;
  }

  // The workspace may be a folder inside its repository, or not yet be in one.
  void find_repository() {
    work_tree_ = folder_;
    std::error_code ignored;
    for (Path above = folder_; record_.top.is_root() && above.has_relative_path();
         above = above.parent_path()) {
      if (result_.other_inputs.add(above / ".git").inode == 0) continue;
      work_tree_ = above;
      break;
    }
    git_ = follow(work_tree_ / ".git", "gitdir: ", work_tree_ / ".git");
    common_ = follow(git_ / "commondir", "", git_);
    guard_path(root_, git_, result_.protected_paths);
    for (const Path& marker : {git_ / "HEAD", common_ / "objects", common_ / "refs"}) {
      if (std::filesystem::exists(marker, ignored)) continue;
      result_.other_inputs.add(marker);
      is_repository_ = false;
    }
  }

  // Where a file such as `.git` or `commondir` points.
  Path follow(const Path& file, std::string_view prefix, const Path& otherwise) {
    const auto text = result_.other_inputs.read(file, RelPath::kMaxLength);
    if (!text || !text->starts_with(prefix)) return otherwise;
    const std::string_view target = std::string_view(*text).substr(prefix.size());
    return file.parent_path() / target.substr(0, target.find_first_of("\r\n"));
  }

  // Every include is followed and every hooksPath counts, whichever of them git would choose.
  void read_config(const Path& file, int depth) {
    if (result_.other_inputs.has(file) || depth > kMaxIncludeDepth) return;
    guard_path(root_, file, result_.protected_paths);
    const auto text = result_.other_inputs.read(file, kMaxGitConfigSize);
    if (!text) return;
    // git runs nothing from a config that it cannot parse.
    std::ignore = parse_git_config(*text, [&](const GitSetting& setting) -> Status {
      const std::string key = setting.key();
      if (key == "core.ignorecase") ignore_case_ = setting.value.value_or("true");
      if (!setting.value || setting.value->empty()) return {};
      if (key == "core.excludesfile") excludes_file_ = *setting.value;
      if (setting.section == "core" && setting.name == "hookspath")
        guard_hooks(expanded(*setting.value, work_tree_));
      if ((setting.section == "include" || setting.section == "includeif") &&
          setting.name == "path")
        read_config(expanded(*setting.value, file.parent_path()), depth + 1);
      return {};
    });
  }

  void guard_hooks(Path folder) {
    std::vector<RelPath>& guarded = result_.hook_paths;
    if (!folder.has_filename()) folder = folder.parent_path();
    result_.other_inputs.add(folder);
    guard_path(root_, folder, guarded);
    // Husky's hooks, in .husky/_, run the scripts in the folder above.
    if (folder.filename() == "_") guard_path(root_, folder.parent_path(), guarded);
    // A hook may be a symlink to a script elsewhere, or lie in the root, which is never held.
    for (const std::string_view hook : kGitHookNames) guard_path(root_, folder / hook, guarded);
  }

  // PATH may lead into the workspace, where the sandbox can put a `git`, and an entry of the user's
  // environment may name another repository.
  Result<ProgramResult> run_git(std::initializer_list<std::string> arguments) const {
    std::error_code ignored;
    std::string git = find_program("git").value_or("git");
    for (const Path& form : {Path(git), std::filesystem::weakly_canonical(git, ignored)})
      if (folder_contains(root_, form) || folder_contains(work_tree_, form)) git = "/usr/bin/git";
    Program program{{git, "-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null", "-c",
                     "protocol.allow=never"},
                    current_environment(),
                    folder_};
    if (is_repository_)
      program.argv.insert(program.argv.end(), {"--git-dir", git_, "--work-tree", work_tree_});
    program.argv.insert(program.argv.end(), arguments);
    std::erase_if(*program.environment, [](const std::string& entry) {
      return entry.starts_with("GIT_") && !entry.starts_with("GIT_CONFIG_");
    });
    program.environment->emplace_back("GIT_NO_LAZY_FETCH=1");
    return run_program(program, {.keep = kMaxTrackedBytes});
  }

  // Only git knows which of the files that set the key apply. Empty if none does.
  std::string ask_git_config(const char* type, const char* key,
                             const std::string& last_seen) const {
    const auto answer = run_git({"config", "-z", "--type", type, "--get", key});
    if (!answer || answer->status > 1) return last_seen;
    return answer->out.substr(0, answer->out.find('\0'));
  }

  void read_tracked() {
    std::error_code ignored;
    if (!is_repository_ || !std::filesystem::exists(git_ / "index", ignored)) return;
    Result<ProgramResult> listed = run_git({"ls-files", "-z"});
    if (listed && listed->status == 0) {
      record_.tracked = std::move(listed->out);
      return;
    }
    record_.problem = "git could not tell whether it is tracked: " +
                      (listed ? printable(listed->err.substr(0, listed->err.find('\n')))
                              : listed.error().message);
    is_complete_ = listed.code() != EINTR && listed.code() != ETIMEDOUT;
  }

  void add_outer_file(const Path& file, size_t depth, Result<std::string> text) {
    IgnoreText& added = record_.outer_files.emplace_back();
    const Path shown = file.lexically_normal();
    added.name =
        printable(folder_contains(work_tree_, shown) ? shown.lexically_relative(root_).native()
                                                     : shown.native());
    added.depth = depth;
    if (text)
      added.current = std::move(*text);
    else if (!has_vanished(text.code()) && text.code() != EISDIR && text.code() != EACCES)
      added.problem = text.error().message;
  }

  void read_files_above() {
    if (folder_ == work_tree_) return;
    record_.prefix = folder_.lexically_relative(work_tree_).native() + '/';
    Path above = folder_;
    for (size_t depth = std::ranges::count(record_.prefix, '/'); depth-- > 0;) {
      above = above.parent_path();
      const Path file = above / kGitIgnoreName;
      result_.ignore_inputs.add(file);
      add_outer_file(file, depth, read_git_ignore(AT_FDCWD, file));
      IgnoreText& added = record_.outer_files.back();
      added.earlier = edits_.earlier_versions(file, added.current);
    }
  }

  void read_excludes(const Path& file) {
    guard_path(root_, file, result_.protected_paths);
    add_outer_file(file, 0, result_.ignore_inputs.read(file, IgnorePatterns::kMaxText));
  }

  // The name of the file that ignores the workspace or a folder above it. Empty if none does.
  std::string file_that_ignores_workspace() const {
    std::vector<IgnoreFile> files;
    files.reserve(record_.outer_files.size());
    for (const IgnoreText& text : record_.outer_files)
      files.emplace_back(text, record_.ignore_case);
    const FoldedPath way(record_.prefix, record_.ignore_case);
    for (size_t depth = 1; depth <= way.names().size(); ++depth) {
      for (const IgnoreFile& file : files) {
        if (file.text().depth >= depth) continue;
        const auto match = file.match(way.names().first(depth).subspan(file.text().depth), true);
        if (match && match->ignored) return file.text().name;
        if (match) break;
      }
    }
    return "";
  }

  // A workspace that its repository ignores whole, such as a project below a home that is kept in
  // git, is no part of that repository. Nothing at all would cross otherwise.
  void judge_workspace_itself() {
    if (record_.prefix.empty()) return;
    record_.top_ignored_by = file_that_ignores_workspace();
    result_.rests_on_index |= !record_.top_ignored_by.empty();
    if (record_.top_ignored_by.empty() || !record_.tracked.empty() || !record_.problem.empty())
      return;
    record_.top_ignored_by.clear();
    record_.prefix.clear();
    record_.outer_files.erase(record_.outer_files.begin(), record_.outer_files.end() - 1);
  }

  const Path root_;
  const Path folder_;  // where the work tree starts in the workspace
  IgnoreEdits& edits_;
  Path work_tree_;
  Path git_;
  Path common_;  // what linked work trees share
  bool is_repository_ = true;
  bool is_complete_ = true;  // git was not interrupted
  // The last value that any config file gives.
  std::optional<std::string> ignore_case_;
  std::optional<std::string> excludes_file_;
  RepositoryRecord record_;
  HostRepository result_;
};

}  // namespace

HostRepository HostRepository::read(const std::string& root, const RelPath& top,
                                    IgnoreEdits& edits) {
  return RepositoryReader(root, top, edits).read();
}

}  // namespace hermitfs
