#include "git/excludes.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <filesystem>
#include <ranges>
#include <set>
#include <span>
#include <vector>

#include "base/io.h"
#include "base/text.h"
#include "git/repository.h"
#include "policy/ignore_patterns.h"
#include "tree/temp_name.h"
#include "tree/tree_walk.h"

namespace hermitfs::git {
namespace {

// Many projects leave these to each user, and tools in the sandbox make them.
constexpr const char* kUsualExcludes = "node_modules/\n.venv/\n/venv/\n__pycache__/\n.env\n";

std::string temp_file_pattern() { return fmt::format("{}*{}", kTempPrefix, kTempSuffix); }

// The places in an anchored pattern's `globs` at which a path below `folders` goes on.
std::set<size_t> globs_left_after(const std::vector<std::string>& globs,
                                  std::span<const std::string> folders) {
  std::set<size_t> places = {0};
  for (const std::string& folder : folders) {
    std::set<size_t> next;
    for (size_t place : places) {
      for (; place < globs.size() && globs[place] == "**"; ++place) next.insert(place);
      if (place + 1 < globs.size() && ::fnmatch(globs[place].c_str(), folder.c_str(), 0) == 0)
        next.insert(place + 1);
    }
    places = std::move(next);
  }
  return places;
}

}  // namespace

std::string patterns_below(std::string_view text, std::string_view way) {
  const std::vector<std::string> folders = split_records(way, '/');
  std::string below;
  for (const std::string_view line : IgnorePatterns::git_lines(text)) {
    std::string_view pattern = line;
    const std::string_view negation = pattern.starts_with('!') ? "!" : "";
    pattern.remove_prefix(negation.size());
    const std::string_view last_slash = pattern.ends_with('/') ? "/" : "";
    pattern.remove_suffix(last_slash.size());
    if (pattern.find('/') == std::string_view::npos) {
      below.append(line).push_back('\n');
      continue;
    }
    if (pattern.starts_with('/')) pattern.remove_prefix(1);
    const std::vector<std::string> globs = split_records(std::string(pattern) + '/', '/');
    for (const size_t place : globs_left_after(globs, folders))
      below += fmt::format("{}/{}{}\n", negation, fmt::join(std::span(globs).subspan(place), "/"),
                           last_slash);
  }
  return below;
}

std::string sandbox_excludes(const Rules& rules, const std::string& workspace) {
  std::string text = kUsualExcludes;
  // A Python environment may have any name, and the sandbox's is likely to have the host's.
  for (const std::filesystem::path& entry : list_folder(workspace)) {
    const Result<RelPath> path = RelPath::parse(entry.filename().native());
    if (path && rules.judge(*path, Rules::EntryType::kFolder).reason == Reason::kDependencies)
      text += IgnorePatterns::quote(*path) + "/\n";
  }
  for (const RepositoryRecord& record : rules.source().git.repositories) {
    if (!record.top.is_root()) continue;
    for (const IgnoreText& file : std::views::reverse(record.outer_files)) {
      std::string_view way = record.prefix;
      for (size_t depth = 0; depth < file.depth; ++depth) way.remove_prefix(way.find('/') + 1);
      text += patterns_below(file.current, way);
    }
  }
  return text + temp_file_pattern() + '\n';
}

Status exclude_temporary_files(const std::string& workspace) {
  const std::optional<Workspace> found = TRY(Workspace::find(workspace, 077));
  if (!found) return {};
  const std::string folder = found->common_dir + "/info";
  const std::string path = folder + "/exclude";
  const Result<std::string> read = read_file(path, IgnorePatterns::kMaxText);
  if (!read && read.code() != ENOENT) return read.error();
  const std::string text = read.value_or("");
  const std::string pattern = temp_file_pattern();
  if (std::ranges::count(IgnorePatterns::git_lines(text), pattern) > 0) return {};

  ::mkdir(folder.c_str(), ACCESSPERMS);
  const UniqueFd file =
      TRY(own_fd(::open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, DEFFILEMODE),
                 printable(path)));
  return write_all(file.get(), (text.empty() || text.ends_with('\n') ? "" : "\n") + pattern + '\n');
}

}  // namespace hermitfs::git
