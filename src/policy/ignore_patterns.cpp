#include "policy/ignore_patterns.h"

#include <fnmatch.h>

#include <algorithm>
#include <optional>
#include <ranges>

#include "base/text.h"

namespace hermitfs {
namespace {

constexpr std::string_view kGlobSyntax = "*?[]\\";

bool is_plain_glob(std::string_view glob) { return glob.find_first_of(kGlobSyntax) == glob.npos; }

// From the last dot on; empty if there is none.
std::string_view extension_of(std::string_view name) {
  return name.substr(std::min(name.rfind('.'), name.size()));
}

// Takes one line off `text`, whichever of LF, CRLF and CR ends it.
std::string_view take_ignore_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
  text.remove_prefix(line.size());
  if (text.starts_with('\r')) text.remove_prefix(1);
  if (text.starts_with('\n')) text.remove_prefix(1);
  return line;
}

std::string_view without_trailing_blanks(std::string_view line) {
  size_t kept = 0;
  for (size_t at = 0; at < line.size(); ++at) {
    if (line[at] == ' ' || line[at] == '\t') continue;
    if (line[at] == '\\') ++at;
    kept = at + 1;
  }
  return line.substr(0, kept);
}

// Nothing for a line that can match no path.
std::optional<IgnorePatterns::Pattern> parse_ignore_line(std::string_view line) {
  IgnorePatterns::Pattern pattern;
  line = without_trailing_blanks(line);
  if (line.starts_with('#')) return {};
  if ((pattern.negated = line.starts_with('!'))) line.remove_prefix(1);
  if ((pattern.folders_only = line.ends_with('/'))) line.remove_suffix(1);
  if (line.find('/') == line.npos) pattern.folders.emplace_back();
  if (line.starts_with('/')) line.remove_prefix(1);
  if (line.empty()) return {};

  std::string folded = fold_case(line);
  for (size_t at = 0; (at = folded.find("[:upper:]", at)) != folded.npos;)
    folded.replace(at, 9, "[:lower:]");
  for (const auto part : std::views::split(folded, '/')) {
    const std::string glob(part.begin(), part.end());
    if (glob.empty()) return {};
    const bool any_depth = glob.size() > 1 && glob.find_first_not_of('*') == glob.npos;
    pattern.folders.push_back(any_depth ? "" : glob);
  }
  if (pattern.folders.back().empty()) pattern.folders.emplace_back("*");
  pattern.name = std::move(pattern.folders.back());
  pattern.folders.pop_back();
  return pattern;
}

bool glob_matches(const std::string& glob, std::string_view name) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): a NUL follows each folded name
  return ::fnmatch(glob.c_str(), name.data(), 0) == 0;
}

// Backtracks only to the latest `**`, which can match whatever an earlier one could.
bool folders_match(const std::vector<std::string>& globs, FoldedNames folders) {
  size_t glob = 0;
  size_t folder = 0;
  size_t retry_glob = 0;  // just after the latest `**`; 0 for none
  size_t retry_folder = 0;
  for (;;) {
    if (glob < globs.size() && globs[glob].empty()) {
      retry_glob = ++glob;
      retry_folder = folder;
      if (glob == globs.size()) return true;
    } else if (folder == folders.size()) {
      return glob == globs.size();
    } else if (glob < globs.size() && glob_matches(globs[glob], folders[folder])) {
      ++glob, ++folder;
    } else if (retry_glob == 0) {
      return false;
    } else {
      glob = retry_glob;
      folder = ++retry_folder;
    }
  }
}

}  // namespace

Result<IgnorePatterns> IgnorePatterns::parse(std::string_view text) {
  if (text.size() > kMaxText) return Error{EFBIG, "it is larger than 1 MiB"};
  if (text.find('\0') != text.npos || text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    return Error{EINVAL, "it holds NUL bytes or is UTF-16; save it as UTF-8"};
  IgnorePatterns patterns;
  for (uint32_t number = 1; !text.empty(); ++number) {
    const auto at_line = [&](const char* problem) {
      return Error{EINVAL, "line " + std::to_string(number) + problem};
    };
    std::string_view line = take_ignore_line(text);
    // A byte order mark may start any line, since such files get joined with `cat`.
    if (line.starts_with("\ufeff")) line.remove_prefix(3);
    if (line.size() > kMaxLine) return at_line(" is longer than 8192 bytes");
    auto pattern = parse_ignore_line(line);
    if (!pattern) continue;
    pattern->line = number;
    patterns.bucket_for(*pattern).push_back(std::move(*pattern));
    if (patterns.unindexed_.size() > kMaxUnindexed)
      return at_line(" is past the limit of 2000 patterns that end in a wildcard");
  }
  return patterns;
}

IgnorePatterns::Bucket& IgnorePatterns::bucket_for(const Pattern& pattern) {
  if (is_plain_glob(pattern.name)) return by_name_[pattern.name];
  const std::string_view extension = extension_of(pattern.name);
  if (!extension.empty() && is_plain_glob(extension)) return by_extension_[std::string(extension)];
  return unindexed_;
}

std::string IgnorePatterns::quote(const RelPath& path) {
  std::string pattern = path.depth() == 1 ? "/" : "";
  const bool legible = printable(path.str()) == path.str();
  // Each `?` must stand for one byte of the folded name, which may be the shorter.
  for (const char byte : legible ? path.str() : fold_case(path.str())) {
    if (kGlobSyntax.find(byte) != kGlobSyntax.npos) pattern += '\\';
    pattern += legible || (byte >= ' ' && byte <= '~') ? byte : '?';
  }
  if (pattern.ends_with(' ')) pattern.insert(pattern.size() - 1, "\\");
  if (pattern.starts_with('#') || pattern.starts_with('!')) pattern.insert(0, "/");
  return pattern;
}

const IgnorePatterns::Pattern* IgnorePatterns::match(FoldedNames path, bool is_folder) const {
  if (path.empty()) return nullptr;
  const std::string_view name = path.back();
  const Pattern* last = nullptr;
  const auto search = [&](const Bucket& bucket) {
    for (size_t left = bucket.size(); left > 0; --left) {
      const Pattern* pattern = &bucket[left - 1];
      if (last != nullptr && last->line > pattern->line) return;
      if ((is_folder || !pattern->folders_only) && glob_matches(pattern->name, name) &&
          folders_match(pattern->folders, path.first(path.size() - 1)))
        last = pattern;
    }
  };
  if (const auto found = by_name_.find(name); found != by_name_.end()) search(found->second);
  if (const auto found = by_extension_.find(extension_of(name)); found != by_extension_.end())
    search(found->second);
  search(unindexed_);
  return last;
}

}  // namespace hermitfs
