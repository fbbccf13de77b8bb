#include "policy/repository.h"

#include <algorithm>
#include <utility>

namespace hermitfs {

size_t IgnoreText::size() const {
  size_t bytes = sizeof(IgnoreText) + name.size() + current.size() + problem.size();
  for (const std::string& version : earlier) bytes += sizeof(std::string) + version.size();
  return bytes;
}

IgnoreFile::IgnoreFile(IgnoreText text, bool ignore_case) : text_(std::move(text)) {
  using enum IgnorePatterns::Dialect;
  const auto add = [&](const std::string& version) {
    Result<IgnorePatterns> parsed =
        IgnorePatterns::parse(version, ignore_case ? kGitAnyCase : kGit);
    versions_.push_back(parsed ? std::optional(std::move(*parsed)) : std::nullopt);
    if (!parsed && versions_.size() == 1) text_.problem = parsed.error().message;
  };
  add(text_.current);
  if (!text_.problem.empty()) versions_.front().reset();
  std::ranges::for_each(text_.earlier, add);
}

std::optional<IgnoreFile::Match> IgnoreFile::match(FoldedNames path, bool is_folder) const {
  bool all_negate = true;
  for (const std::optional<IgnorePatterns>& version : versions_) {
    const bool outdated = &version != &versions_.front();
    if (!version) return Match{true, outdated};
    const IgnorePatterns::Pattern* pattern = version->match(path, is_folder);
    if (pattern != nullptr && !pattern->negated) return Match{true, outdated, pattern->line};
    all_negate &= pattern != nullptr;
  }
  return all_negate ? std::optional(Match()) : std::nullopt;
}

Repository::Repository(RepositoryRecord record) : record_(std::move(record)) {
  for (const IgnoreText& text : record_.outer_files)
    outer_files_.emplace_back(text, record_.ignore_case);
  if (record_.ignore_case) folded_ = fold_case(record_.tracked);
  for (size_t start = 0; start < (record_.ignore_case ? folded_ : record_.tracked).size();) {
    const std::string_view path = tracked_at(start);
    tracked_.push_back(start);
    has_whole_folders_ |= path.ends_with('/');
    start += path.size() + 1;
  }
  const auto path_at = [this](uint32_t start) { return tracked_at(start); };
  if (!std::ranges::is_sorted(tracked_, {}, path_at)) std::ranges::sort(tracked_, {}, path_at);
}

std::string_view Repository::first_tracked_from(std::string_view path) const {
  const auto path_at = [this](uint32_t start) { return tracked_at(start); };
  const auto found = std::ranges::lower_bound(tracked_, path, {}, path_at);
  return found == tracked_.end() ? std::string_view() : path_at(*found);
}

bool Repository::tracks(const RelPath& path, bool is_folder) const {
  if (tracked_.empty() || path == record_.top) return !tracked_.empty();
  std::string inner = path.str().substr(record_.top.is_root() ? 0 : record_.top.str().size() + 1);
  if (record_.ignore_case) inner = fold_case(inner);
  const auto is_listed = [this](std::string_view text) { return first_tracked_from(text) == text; };
  if (is_listed(inner)) return true;
  if (has_whole_folders_) {
    for (size_t slash = 0; (slash = inner.find('/', slash + 1)) != std::string::npos;)
      if (is_listed(std::string_view(inner).substr(0, slash + 1))) return true;
    if (is_listed("/")) return true;
  }
  inner += '/';
  return is_folder && first_tracked_from(inner).starts_with(inner);
}

std::string shorten_tracked(std::string tracked, size_t limit) {
  constexpr size_t kDeepest = 8;
  for (size_t depth = kDeepest; depth > 0 && tracked.size() > limit; --depth) {
    std::string shorter;
    std::string_view latest;
    for (size_t start = 0; start < tracked.size();) {
      std::string_view path = &tracked[start];
      start += path.size() + 1;
      size_t end = 0;
      for (size_t level = 0; level < depth && end < path.size(); ++level)
        end = std::min(path.find('/', end), path.size() - 1) + 1;
      path = path.substr(0, end);
      if (std::exchange(latest, path) != path) shorter.append(path).push_back('\0');
    }
    tracked = std::move(shorter);
  }
  return tracked.size() > limit ? std::string{'/', '\0'} : tracked;
}

}  // namespace hermitfs
