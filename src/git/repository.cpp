#include "git/repository.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "base/interrupt.h"
#include "base/io.h"
#include "base/process.h"
#include "base/text.h"

namespace hermitfs::git {
namespace {

constexpr size_t kMaxGitOutput = size_t{1} << 30;
constexpr size_t kMaxGitErrors = 2048;
constexpr auto kLongestGitRun = 24h;
constexpr size_t kMaxRefName = 1024;

// The daemon may have been started from a git hook, whose variables name some other repository.
Environment environment_for(const Repository& repository, const GitCall& call) {
  Environment environment = current_environment();
  std::erase_if(environment, [&](const std::string& entry) {
    return entry.starts_with("LC_ALL=") ||
           (entry.starts_with("GIT_") &&
            (repository.isolated || !entry.starts_with("GIT_CONFIG_")));
  });
  environment.insert(environment.end(), {"LC_ALL=C", "GIT_NO_LAZY_FETCH=1", "GIT_ALLOW_PROTOCOL=",
                                         "GIT_NO_REPLACE_OBJECTS=1", "GIT_OPTIONAL_LOCKS=0"});
  if (repository.isolated)
    environment.insert(environment.end(), {"GIT_CONFIG_GLOBAL=/dev/null", "GIT_CONFIG_NOSYSTEM=1"});
  if (!repository.git_dir.empty()) environment.push_back("GIT_DIR=" + repository.git_dir);
  if (!repository.git_dir.empty() && !repository.folder.empty())
    environment.push_back("GIT_WORK_TREE=" + repository.folder);
  if (!call.index.empty()) environment.push_back("GIT_INDEX_FILE=" + call.index);
  return environment;
}

Commit parse_commit(Id id, std::string_view text) {
  Commit commit{std::move(id)};
  take_field(text, ' ');
  commit.tree = take_field(text, '\n');
  while (text.starts_with("parent ")) {
    take_field(text, ' ');
    commit.parents.emplace_back(take_field(text, '\n'));
  }
  commit.rest = text;
  return commit;
}

bool has_git_entry_above(std::filesystem::path folder) {
  for (;; folder = folder.parent_path()) {
    if (path_exists(folder / ".git")) return true;
    if (!folder.has_relative_path()) return false;
  }
}

}  // namespace

std::string Commit::rewritten(const Id& new_tree, const Ids& new_parents) const {
  std::string text = "tree " + new_tree + '\n';
  for (const Id& parent : new_parents) text += "parent " + parent + '\n';
  std::string_view left = rest;
  for (bool dropping = false; !left.empty() && !left.starts_with('\n');) {
    const std::string_view header = take_field(left, '\n');
    if (!header.starts_with(' '))
      dropping = header.starts_with("gpgsig") || header.starts_with("mergetag");
    if (!dropping) (text += header) += '\n';
  }
  return text.append(left);
}

Result<std::string> Repository::run(const std::vector<std::string>& arguments,
                                    const GitCall& call) const {
  Program program{
      .argv = {"/bin/sh", "-c", fmt::format("umask {:03o}; exec git \"$@\"", umask), "hermitfs",
               "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false"},
      .environment = environment_for(*this, call),
      .folder = folder};
  program.argv.insert(program.argv.end(), arguments.begin(), arguments.end());
  const UniqueFd input = TRY(memory_file(call.input));
  const UniqueFd output = TRY(memory_file({}));
  const ProgramResult git =
      TRY(run_program(program, {.timeout = kLongestGitRun,
                                .keep = kMaxGitErrors,
                                .input = call.input_fd < 0 ? input.get() : call.input_fd,
                                .output = call.output_fd < 0 ? output.get() : call.output_fd}));
  if (git.status != 0)
    return Error{EIO,
                 fmt::format("git {} failed: {}", arguments.front(),
                             printable(fmt::to_string(fmt::join(split_records(git.err), "; "))))};
  ::lseek(output.get(), 0, SEEK_SET);
  return read_all(output.get(), kMaxGitOutput);
}

Result<std::string> Repository::line(const std::vector<std::string>& arguments,
                                     const GitCall& call) const {
  std::string text = TRY(run(arguments, call));
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

Result<Ids> Repository::rev_list(const std::vector<std::string>& options,
                                 const Ids& revisions) const {
  if (revisions.empty()) return Ids();
  std::vector<std::string> arguments = {"rev-list"};
  arguments.insert(arguments.end(), options.begin(), options.end());
  arguments.emplace_back("--stdin");
  return split_records(TRY(run(arguments, {.input = join_records(revisions)})));
}

Result<Head> Repository::head() const {
  Head found{.branch = line({"symbolic-ref", "-q", "HEAD"}).value_or({})};
  found.commit = TRY(resolve({"HEAD"}, "commit")).front();
  return found;
}

Result<Ids> Repository::resolve(const std::vector<std::string>& names,
                                std::string_view type) const {
  if (names.empty()) return Ids();
  Ids ids =
      split_records(TRY(run({"cat-file", "--buffer", "--batch-check=%(objectname) %(objecttype)"},
                            {.input = join_records(names)})));
  if (ids.size() != names.size()) return Error{EINVAL, "a name for git holds a line break"};
  for (Id& answer : ids) {
    const size_t space = answer.rfind(' ');
    const std::string_view found = std::string_view(answer).substr(space + 1);
    const bool fits = type.empty() ? found != "missing" && found != "ambiguous" : found == type;
    answer.resize(fits ? space : 0);
  }
  return ids;
}

// Asked for an object that a partial clone lacks, git may fail. The list of all objects tells then.
Result<std::set<Id>> Repository::existing(const Ids& ids) const {
  const Result<Ids> found = resolve(ids);
  if (found) {
    std::set<Id> present(found->begin(), found->end());
    present.erase("");
    return present;
  }
  TRY(InterruptScope::check());
  const Ids all = split_records(
      TRY(run({"cat-file", "--batch-all-objects", "--unordered", "--batch-check=%(objectname)"})));
  const std::set<Id> wanted(ids.begin(), ids.end());
  std::set<Id> present;
  for (const Id& id : all)
    if (wanted.contains(id)) present.insert(id);
  return present;
}

bool Repository::is_ancestor(const Id& ancestor, const Id& commit) const {
  return ancestor == commit || run({"merge-base", "--is-ancestor", ancestor, commit});
}

Result<std::vector<Commit>> Repository::read_commits(const Ids& ids) const {
  std::vector<Commit> commits;
  if (ids.empty()) return commits;
  const std::string text =
      TRY(run({"cat-file", "--buffer", "--batch=%(objectsize)"}, {.input = join_records(ids)}));
  std::string_view rest = text;
  for (const Id& id : ids) {
    const std::optional<uint64_t> size = parse_number(take_field(rest, '\n'));
    if (!size || *size >= rest.size()) return Error{EIO, "git cannot read the commit " + id};
    commits.push_back(parse_commit(id, rest.substr(0, *size)));
    rest.remove_prefix(*size + 1);
  }
  return commits;
}

Result<Id> Repository::write_object(const std::string& type, std::string text) const {
  return line({"hash-object", "-w", "-t", type, "--stdin"}, {.input = std::move(text)});
}

Result<std::vector<TreeEntry>> Repository::list_files(const Id& tree) const {
  const std::string text = TRY(run({"ls-tree", "-r", "-z", "--full-tree", tree}));
  std::vector<TreeEntry> entries;
  for (std::string_view rest = text; !rest.empty();) {
    TreeEntry& entry = entries.emplace_back();
    entry.mode = leading_number(take_field(rest, ' '), 8);
    take_field(rest, ' ');
    entry.id = take_field(rest, '\t');
    entry.path = take_field(rest, '\0');
  }
  return entries;
}

// Each pair is echoed on a line. Then comes ":OLD_MODE NEW_MODE OLD_ID NEW_ID KIND\0PATH\0".
Result<std::vector<TreeEntry>> Repository::diff_trees(
    const std::vector<std::pair<Id, Id>>& pairs) const {
  GitCall call;
  for (const auto& [from, to] : pairs) call.input += fmt::format("{} {}\n", from, to);
  const std::string text = TRY(
      run({"diff-tree", "--stdin", "-r", "-t", "-z", "--no-renames", "--ignore-submodules=none"},
          call));
  std::vector<TreeEntry> entries;
  size_t compared = 0;
  for (std::string_view rest = text; !rest.empty();) {
    if (!rest.starts_with(':')) {
      take_field(rest, '\n');
      ++compared;
      continue;
    }
    const bool was_folder = take_field(rest, ' ') == ":040000";
    TreeEntry entry{.mode = static_cast<uint32_t>(leading_number(take_field(rest, ' '), 8))};
    take_field(rest, ' ');
    entry.id = take_field(rest, ' ');
    take_field(rest, '\0');
    entry.path = take_field(rest, '\0');
    if (!was_folder || entry.mode != 0) entries.push_back(std::move(entry));
  }
  if (compared != pairs.size()) return Error{EIO, "git lacks a tree of one of the commits"};
  return entries;
}

Result<std::optional<Workspace>> Workspace::find(const std::string& path, mode_t umask) {
  if (path.empty() || !has_git_entry_above(path)) return std::optional<Workspace>();
  if (!find_program("git")) return Error{ENOENT, "git is not installed on this machine"};
  Workspace found{.repository = {.umask = umask}, .path = path};
  const Result<std::string> text =
      found.from_inside().run({"rev-parse", "--absolute-git-dir", "--git-common-dir",
                               "--show-toplevel", "--show-prefix", "--show-object-format"});
  if (!text && text.error().message.find("not a git repository (or any") != std::string::npos)
    return std::optional<Workspace>();
  const std::vector<std::string> lines = split_records(TRY(text));
  if (lines.size() != 5) return Error{EINVAL, "the repository's path holds a line break"};
  found.repository.git_dir = lines[0];
  found.common_dir = std::filesystem::path(path) / lines[1];
  found.repository.folder = lines[2];
  found.prefix = lines[3];
  found.object_format = lines[4];
  if (!found.prefix.empty() && found.from_inside().run({"check-ignore", "-q", path}))
    return std::optional<Workspace>();
  return std::optional(std::move(found));
}

bool is_id(std::string_view text) {
  return (text.size() == 40 || text.size() == 64) &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_ref_name(std::string_view name) {
  if (name == "HEAD") return true;
  const auto has = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
  return name.starts_with("refs/") && name.size() <= kMaxRefName &&
         std::ranges::none_of(name, [](unsigned char c) { return c <= ' ' || c == 0x7f; }) &&
         name.find_first_of("~^:?*[\\") == std::string_view::npos && !has("..") && !has("//") &&
         !has("/.") && !has("@{") && !has(".lock/") && !name.ends_with(".lock") &&
         !name.ends_with('/') && !name.ends_with('.');
}

std::string short_name(std::string_view ref) {
  if (ref.starts_with(kBranchPrefix)) ref.remove_prefix(kBranchPrefix.size());
  return printable(ref);
}

}  // namespace hermitfs::git
