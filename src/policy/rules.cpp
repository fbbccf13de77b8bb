#include "policy/rules.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <list>

#include "base/text.h"
#include "policy/folded_path.h"
#include "policy/ignore_patterns.h"

namespace hermitfs {
namespace {

// The first two together make a folder git metadata, and so do the last two.
constexpr std::array<std::string_view, 4> kMarkerNames = {"objects", "refs", "head", "commondir"};

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

bool is_secret_name(std::string_view name) {
  if (name.starts_with(".env."))
    return !name.ends_with(".example") && !name.ends_with(".sample") &&
           !name.ends_with(".template");
  return is_one_of(name, {".env", ".ssh", ".aws", ".netrc", ".git-credentials"});
}

bool is_home_cache(FoldedNames path) {
  const std::string_view name = path.back();
  if (path.size() == 1)
    return (name.starts_with('.') && name.ends_with("history")) ||
           is_one_of(name, {".cache", ".npm", ".pnpm-store", ".lesshst", ".viminfo", ".wget-hsts",
                            ".zcompdump", ".sudo_as_admin_successful"});
  return path.size() == 2 && ((path[0] == ".local" && is_one_of(name, {"share", "state"})) ||
                              (path[0] == ".cargo" && is_one_of(name, {"registry", "git"})));
}

bool runs_automatically(FoldedNames path, Rules::EntryType type) {
  const std::string_view name = path.back();
  const std::string_view folder = path.size() > 1 ? path[path.size() - 2] : "";
  // A link in such a folder's place would supply its files from wherever it leads.
  if (type == Rules::EntryType::kSymlink && is_one_of(name, {".vscode", ".claude"})) return true;
  return (path.size() == 1 && is_one_of(name, {"hooks", "git-hooks"})) ||
         is_one_of(name, {".envrc", ".mcp.json", ".openclaw"}) ||
         (folder == ".vscode" && name == "tasks.json") ||
         (folder == ".claude" && name.starts_with("settings") && name.ends_with(".json"));
}

// True if `path` is one of `listed`, or a symlink on the way to one.
bool leads_to_any(const std::list<FoldedPath>& listed, FoldedNames path, Rules::EntryType type) {
  return std::ranges::any_of(listed, [&](const FoldedPath& each) {
    const FoldedNames names = each.names();
    return (names.size() == path.size() ||
            (names.size() > path.size() && type == Rules::EntryType::kSymlink)) &&
           std::ranges::equal(names.first(path.size()), path);
  });
}

std::string reason_text(const Verdict& verdict) {
  switch (verdict.reason) {
    case Reason::kRepository:
      return "each side keeps its own git repository";
    case Reason::kSecret:
      return "it may hold secrets";
    case Reason::kHomeCache:
      return "it is a cache or history of the sandbox's home";
    case Reason::kIgnored:
      return "line " + std::to_string(verdict.line) + " of .hermitignore matches it";
    case Reason::kVersionControl:
      return "version control metadata never comes to the host";
    case Reason::kHostSettings:
      return "only the host may change these settings";
    case Reason::kRunsAutomatically:
      return "the host may run it unasked";
    case Reason::kLinkToGuarded:
      return "it is a link to a path that does not come to the host";
    default:
      return "";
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
  LeftOut left{path, reason_text(verdict)};
  for (size_t depth = path.depth(); depth > verdict.depth; --depth) left.path = left.path.parent();
  if (verdict.crossing == Crossing::kExcluded || verdict.crossing == Crossing::kHeld)
    left.allow = "!" + IgnorePatterns::quote(left.path);
  return left;
}

std::optional<RelPath> link_destination(const RelPath& link, std::string_view target) {
  std::string normal =
      (std::filesystem::path(link.parent().str()) / target / "").lexically_normal().string();
  if (normal.ends_with('/')) normal.pop_back();
  const auto reached = RelPath::parse(normal == "." ? "" : normal);
  return reached ? std::optional(*reached) : std::nullopt;
}

GitShape GitShape::of(const std::vector<Entry>& entries) {
  GitShape shape;
  for (const Entry& entry : entries) shape.add_name(entry.name);
  return shape;
}

GitShape GitShape::of_name(std::string_view name) {
  GitShape shape;
  if (name.size() > 9) return shape;  // longer than any marker
  const auto* const found = std::ranges::find(kMarkerNames, fold_case(name));
  if (found != kMarkerNames.end()) shape.seen_ = 1 << (found - kMarkerNames.begin());
  return shape;
}

bool GitShape::is_git() const { return (seen_ & 0b0011) == 0b0011 || (seen_ & 0b1100) == 0b1100; }

struct Rules::Compiled {
  RuleSet source;
  IgnorePatterns patterns;
  std::list<FoldedPath> hook_paths;
  std::list<FoldedPath> protected_paths;

  Reason why_excluded(FoldedNames path) const {
    if (path.back() == ".git") return Reason::kRepository;
    if (is_secret_name(path.back())) return Reason::kSecret;
    if (source.root_is_home && is_home_cache(path)) return Reason::kHomeCache;
    return Reason::kNone;
  }

  Reason why_protected(FoldedNames path, EntryType type) const {
    if (type == EntryType::kGitFolder || is_one_of(path.back(), {".git", ".jj", ".hg"}))
      return Reason::kVersionControl;
    if (is_one_of(path.back(), {".hermitignore", "crabbox.yaml", ".crabbox.yaml"}) ||
        leads_to_any(protected_paths, path, type))
      return Reason::kHostSettings;
    return Reason::kNone;
  }

  // A path is never less restricted than its folder: as in git, `!` does not reach inside.
  Verdict judge(const Verdict& parent, FoldedNames path, EntryType type) const {
    using enum Crossing;
    if (path.empty())
      return type == EntryType::kGitFolder ? Verdict{kProtected, Reason::kVersionControl}
                                           : Verdict{};
    if (parent.crossing == kExcluded) return parent;

    const auto depth = static_cast<uint16_t>(path.size());
    const auto* pattern =
        patterns.match(path, type == EntryType::kFolder || type == EntryType::kGitFolder);
    const bool negated = pattern != nullptr && pattern->negated;
    if (const Reason why = why_excluded(path); why != Reason::kNone && !negated)
      return {kExcluded, why, depth};
    if (pattern != nullptr && !negated) return {kExcluded, Reason::kIgnored, depth, pattern->line};

    if (parent.crossing == kProtected) return parent;
    if (const Reason why = why_protected(path, type); why != Reason::kNone)
      return {kProtected, why, depth};

    if (parent.crossing == kHeld) return parent;
    if (!negated && (runs_automatically(path, type) || leads_to_any(hook_paths, path, type)))
      return {kHeld, Reason::kRunsAutomatically, depth};
    return {};
  }
};

Rules::EntryType Rules::type_of(uint32_t mode) {
  if (S_ISDIR(mode)) return EntryType::kFolder;
  return S_ISLNK(mode) ? EntryType::kSymlink : EntryType::kFile;
}

Rules::Rules() : compiled_(std::make_shared<Compiled>()) {}

Result<Rules> Rules::compile(RuleSet source) {
  auto compiled = std::make_shared<Compiled>();
  compiled->patterns = TRY(IgnorePatterns::parse(source.ignore_text).within(".hermitignore"));
  for (const RelPath& path : source.hook_paths) compiled->hook_paths.emplace_back(path.str());
  for (const RelPath& path : source.protected_paths)
    compiled->protected_paths.emplace_back(path.str());
  compiled->source = std::move(source);
  return Rules(std::move(compiled));
}

const RuleSet& Rules::source() const { return compiled_->source; }

Verdict Rules::judge_entry(const Verdict& parent, const RelPath& path, EntryType type) const {
  return compiled_->judge(parent, FoldedPath(path.str()).names(), type);
}

Verdict Rules::judge(const RelPath& path, EntryType type, const IsGitFolder& is_git) const {
  const FoldedPath folded(path.str());
  const FoldedNames names = folded.names();
  const auto spelled = is_git ? path.names() : std::vector<std::string_view>();
  Verdict verdict;
  RelPath here;
  for (size_t depth = 0; depth <= names.size() && verdict.goes_up(); ++depth) {
    EntryType here_type = depth == names.size() ? type : EntryType::kFolder;
    if (is_git && here_type == EntryType::kFolder) {
      if (depth > 0) here = *here.child(spelled[depth - 1]);
      if (is_git(here)) here_type = EntryType::kGitFolder;
    }
    verdict = compiled_->judge(verdict, names.first(depth), here_type);
  }
  return verdict;
}

Verdict Rules::judge_link(const RelPath& path, std::string_view target,
                          const IsGitFolder& is_git) const {
  const Verdict own = judge(path, EntryType::kSymlink, is_git);
  if (!own.comes_down()) return own;
  const Verdict refused{Crossing::kProtected, Reason::kLinkToGuarded,
                        static_cast<uint16_t>(path.depth())};

  const auto reached = link_destination(path, target);
  if (!reached) return refused;

  // The defaults are asked too, since no line of .hermitignore may unguard a repository.
  const Verdict by_default = Rules().judge(*reached, EntryType::kFolder, is_git);
  const Verdict verdict = judge(*reached, EntryType::kFolder, is_git);
  if (verdict.crossing == Crossing::kProtected || by_default.crossing == Crossing::kProtected ||
      by_default.reason == Reason::kRepository)
    return refused;
  if (verdict.comes_down()) return {};
  const auto* pattern = compiled_->patterns.match(FoldedPath(path.str()).names(), false);
  if (pattern != nullptr && pattern->negated) return {};
  return {Crossing::kHeld, refused.reason, refused.depth};
}

}  // namespace hermitfs
