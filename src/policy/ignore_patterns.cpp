#include "policy/ignore_patterns.h"

#include <fnmatch.h>

#include <algorithm>
#include <optional>

#include "base/text.h"

namespace hermitfs {
namespace {

constexpr std::string_view kGlobSyntax = "*?[]\\";

bool is_plain_glob(std::string_view glob) { return glob.find_first_of(kGlobSyntax) == glob.npos; }

// From the last dot on; empty if there is none.
std::string_view extension_of(std::string_view name) {
  return name.substr(std::min(name.rfind('.'), name.size()));
}

using IgnoreDialect = IgnorePatterns::Dialect;

// Takes one line off `text`, without its end and its trailing blanks. git takes neither a lone CR
// for an end, nor a tab for a blank, nor a byte order mark after the first line for one.
std::string_view take_ignore_line(std::string_view& text, bool is_first, IgnoreDialect dialect) {
  const bool is_git = dialect != IgnoreDialect::kHermitignore;
  std::string_view line = text.substr(0, text.find_first_of(is_git ? "\n" : "\r\n"));
  text.remove_prefix(line.size());
  if (text.starts_with('\r')) text.remove_prefix(1);
  if (text.starts_with('\n')) text.remove_prefix(1);
  if (line.ends_with('\r')) line.remove_suffix(1);
  // In a .hermitignore it may start any line, since such files get joined with `cat`.
  if ((is_first || !is_git) && line.starts_with("\ufeff")) line.remove_prefix(3);
  line = line.substr(0, line.find('\0'));

  size_t kept = 0;
  for (size_t at = 0; at < line.size(); ++at) {
    if (line[at] == ' ' || (line[at] == '\t' && !is_git)) continue;
    if (line[at] == '\\') ++at;
    kept = at + 1;
  }
  return line.substr(0, kept);
}

// The index of the `]` that closes the bracket expression at `at`, or npos.
size_t end_of_brackets(std::string_view glob, size_t at) {
  ++at;
  if (at < glob.size() && (glob[at] == '!' || glob[at] == '^')) ++at;
  for (const size_t first = at; at < glob.size(); ++at) {
    if (glob[at] == ']' && at > first) return at;
    if (glob[at] == '\\') {
      ++at;
    } else if (glob.substr(at).starts_with("[:")) {
      const size_t close = glob.find(']', at + 2);
      if (close != glob.npos && close > at + 2 && glob[close - 1] == ':') at = close;
    }
  }
  return glob.npos;
}

// Cuts a pattern at its slashes. Nothing if git would match no path with it.
std::optional<std::vector<std::string>> split_globs(std::string_view pattern) {
  std::vector<std::string> globs(1);
  for (size_t at = 0; at < pattern.size(); ++at) {
    const size_t last = pattern[at] == '['    ? end_of_brackets(pattern, at)
                        : pattern[at] == '\\' ? at + 1
                                              : at;
    if (last >= pattern.size()) return {};
    if (pattern[last] == '/')
      globs.emplace_back();
    else
      globs.back() += pattern.substr(at, last - at + 1);
    at = last;
  }
  if (std::ranges::any_of(globs, &std::string::empty)) return {};
  return globs;
}

// Nothing for a line that can match no path.
std::optional<IgnorePatterns::Pattern> parse_ignore_line(std::string_view line,
                                                         IgnoreDialect dialect) {
  IgnorePatterns::Pattern pattern;
  if (line.starts_with('#')) return {};
  if ((pattern.negated = line.starts_with('!'))) line.remove_prefix(1);
  if ((pattern.folders_only = line.ends_with('/'))) line.remove_suffix(1);
  if (line.find('/') == line.npos) pattern.folders.emplace_back();
  if (line.starts_with('/')) line.remove_prefix(1);

  std::string spelled(line);
  if (dialect != IgnoreDialect::kGit) {
    spelled = fold_case(line);
    for (size_t at = 0; (at = spelled.find("[:upper:]", at)) != spelled.npos;)
      spelled.replace(at, 9, "[:lower:]");
  }
  const auto globs = split_globs(spelled);
  if (!globs) return {};
  for (const std::string& glob : *globs) {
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

Result<IgnorePatterns> IgnorePatterns::parse(std::string_view text, Dialect dialect) {
  if (text.size() > kMaxText) return Error{EFBIG, "it is larger than 1 MiB"};
  const bool has_nul = dialect == Dialect::kHermitignore && text.find('\0') != text.npos;
  if (has_nul || text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    return Error{EINVAL, "it holds NUL bytes or is UTF-16; save it as UTF-8"};
  IgnorePatterns patterns;
  for (uint32_t number = 1; !text.empty(); ++number) {
    const auto at_line = [&](const char* problem) {
      return Error{EINVAL, "line " + std::to_string(number) + problem};
    };
    const std::string_view line = take_ignore_line(text, number == 1, dialect);
    if (line.size() > kMaxLine) return at_line(" is longer than 8192 bytes");
    auto pattern = parse_ignore_line(line, dialect);
    if (!pattern) continue;
    pattern->line = number;
    if (dialect == Dialect::kHermitignore && pattern->negated && pattern->is_anchored())
      patterns.allowed_ways_.push_back(pattern->folders);
    patterns.bucket_for(*pattern).push_back(std::move(*pattern));
    if (patterns.unindexed_.size() > kMaxUnindexed)
      return at_line(" is past the limit of 2000 patterns that end in a wildcard");
  }
  return patterns;
}

std::vector<std::string_view> IgnorePatterns::git_lines(std::string_view text) {
  std::vector<std::string_view> lines;
  for (bool is_first = true; !text.empty(); is_first = false) {
    const std::string_view line = take_ignore_line(text, is_first, Dialect::kGit);
    if (!line.empty() && !line.starts_with('#')) lines.push_back(line);
  }
  return lines;
}

bool IgnorePatterns::allows_below(FoldedNames folder) const {
  return std::ranges::any_of(allowed_ways_, [&](const std::vector<std::string>& globs) {
    for (size_t depth = 0; depth < folder.size(); ++depth) {
      if (depth < globs.size() && globs[depth].empty()) return true;
      if (depth == globs.size() || !glob_matches(globs[depth], folder[depth])) return false;
    }
    return true;
  });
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
