#include "policy/verdict.h"

#include <algorithm>
#include <cctype>

#include "base/text.h"
#include "policy/ignore_patterns.h"

namespace hermitfs {
namespace {

constexpr size_t kMaxPathsNamed = 6;

std::span<const LeftOut> first_few(std::span<const LeftOut> paths) {
  return paths.first(std::min(paths.size(), kMaxPathsNamed));
}

std::string reason_text(const Verdict& verdict) {
  const std::string line = verdict.line == 0 ? "" : "line " + std::to_string(verdict.line) + " of ";
  switch (verdict.reason) {
    case Reason::kRepository:
      return "each side keeps its own git repository";
    case Reason::kSecret:
      return "it may hold secrets";
    case Reason::kHomeCache:
      return "it is a cache or history of the sandbox's home";
    case Reason::kIgnored:
      return line + ".hermitignore matches it";
    case Reason::kVersionControl:
      return "version control metadata never comes to the host";
    case Reason::kHostSettings:
      return "only the host may change these settings";
    case Reason::kRunsAutomatically:
      return "the host may run it unasked";
    case Reason::kLinkToGuarded:
      return "it is a link to a path that does not come to the host";
    case Reason::kCredential:
      return "it has the name of a key or of credentials, and git does not track it";
    case Reason::kDependencies:
      return "each side keeps its own dependencies and caches";
    case Reason::kGitIgnored:
      return "git ignores it, by " + line + verdict.file;
    case Reason::kOnceGitIgnored:
      return verdict.file + " ignored it until a sandbox edited that file";
    case Reason::kBadIgnoreFile:
      return verdict.file + " may ignore it, and cannot be used";
    case Reason::kDotName:
      return "its name starts with a dot, so a tool on the host may act on it";
    default:
      return "the sandbox withholds it";
  }
}

}  // namespace

std::string LeftOut::reason() const {
  return allow.empty() ? why : why + " (to allow it, add to .hermitignore: " + allow + ")";
}

std::string LeftOut::text() const {
  return (path.is_root() ? "." : printable(path.str())) + ": " + reason();
}

LeftOut explain(const RelPath& path, const Verdict& verdict) {
  LeftOut left{path, verdict.comes_down() ? "" : reason_text(verdict)};
  if (!verdict.note.empty()) left.why += ": " + verdict.note;
  for (size_t depth = path.depth(); depth > verdict.depth; --depth) left.path = left.path.parent();
  const bool can_be_allowed =
      verdict.crossing == Crossing::kExcluded || verdict.crossing == Crossing::kHeld;
  if (can_be_allowed && verdict.reason != Reason::kRepository)
    left.allow = "!" + IgnorePatterns::quote(left.path);
  return left;
}

std::string shell_word(std::string_view text) {
  const auto is_plain = [](unsigned char byte) {
    return std::isalnum(byte) != 0 ||
           std::string_view("@:/._-").find(byte) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  if (printable(text) == text) return shell_quote(text);
  std::string word = "$'";
  for (const char& byte : text)
    word += is_plain(byte) ? std::string(1, byte) : "\\x" + to_hex({&byte, 1});
  return word + '\'';
}

std::string name_some(std::span<const LeftOut> paths, size_t total) {
  std::string names;
  for (const LeftOut& left : first_few(paths))
    names += (names.empty() ? "" : ", ") + (left.path.is_root() ? "." : printable(left.path.str()));
  const size_t more = total - first_few(paths).size();
  return more == 0 ? names : names + " and " + std::to_string(more) + " more";
}

std::string name_some(std::span<const RelPath> paths) {
  std::vector<LeftOut> named;
  named.reserve(paths.size());
  for (const RelPath& path : paths) named.push_back({path});
  return name_some(named, paths.size());
}

std::string quote_some(std::span<const LeftOut> paths) {
  std::string words;
  for (const LeftOut& left : first_few(paths)) words += ' ' + shell_word(left.path.str());
  return words;
}

}  // namespace hermitfs
