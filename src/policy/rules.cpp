#include "policy/rules.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <list>
#include <map>
#include <utility>

#include "base/mutex.h"
#include "policy/default_rules.h"
#include "policy/folded_path.h"
#include "policy/ignore_patterns.h"
#include "policy/tree_facts.h"

namespace hermitfs {
namespace {

constexpr std::array<std::string_view, 4> kMarkerNames = {"objects", "refs", "head", "commondir"};
constexpr uint8_t kObjectsAndRefs = 0b0011;
constexpr uint8_t kHeadMarker = 0b0100;
constexpr uint8_t kCommonDirMarker = 0b1000;

// True if `path` is one of `listed`, or a symlink on the way to one.
bool leads_to_any(const std::list<FoldedPath>& listed, FoldedNames path, Rules::EntryType type) {
  return std::ranges::any_of(listed, [&](const FoldedPath& each) {
    const FoldedNames names = each.names();
    return (names.size() == path.size() ||
            (names.size() > path.size() && type == Rules::EntryType::kSymlink)) &&
           std::ranges::equal(names.first(path.size()), path);
  });
}

Verdict each_sides_own(Reason reason) { return {Crossing::kExcluded, reason}; }

// The agent's knowledge of git.
class SummarySource final : public GitSource {
 public:
  explicit SummarySource(const GitSummary& summary) {
    repositories_[{}] = std::make_shared<Repository>(RepositoryRecord());
    for (const RepositoryRecord& record : summary.repositories)
      repositories_[record.top] = std::make_shared<Repository>(record);
    for (const auto& [folder, earlier] : summary.edited_files) earlier_[folder] = earlier;
  }

  std::shared_ptr<const Repository> repository_at(const RelPath& folder, bool /*has_git_entry*/,
                                                  uint64_t /*generation*/) override {
    const auto found = repositories_.find(folder);
    return found == repositories_.end() ? nullptr : found->second;
  }

  std::vector<std::string> earlier_versions(const RelPath& folder,
                                            const std::string& /*current*/) override {
    const auto found = earlier_.find(folder);
    return found == earlier_.end() ? std::vector<std::string>() : found->second;
  }

 private:
  std::map<RelPath, std::shared_ptr<const Repository>> repositories_;
  std::map<RelPath, std::vector<std::string>> earlier_;
};

}  // namespace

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

bool GitShape::is_git() const {
  return (seen_ & kHeadMarker) != 0 && (is_common_folder() || (seen_ & kCommonDirMarker) != 0);
}

bool GitShape::is_common_folder() const { return (seen_ & kObjectsAndRefs) == kObjectsAndRefs; }

bool steers_rules(std::string_view name) {
  return name == kGitIgnoreName || name == ".git" || is_dependency_marker(name);
}

struct GuardedPaths {
  std::list<FoldedPath> hooks;
  std::list<FoldedPath> settings;

  void add(const std::vector<RelPath>& hook_paths, const std::vector<RelPath>& protected_paths) {
    for (const RelPath& path : hook_paths) hooks.emplace_back(path.str());
    for (const RelPath& path : protected_paths) settings.emplace_back(path.str());
  }
};

struct Rules::Compiled {
  RuleSet source;
  IgnorePatterns patterns;
  GuardedPaths guarded;
};

// Judges a path name by name, from the root down. It keeps the folders above the latest path.
class Rules::Judge {
 public:
  // The result for one path, and what the entries of a folder get from it.
  struct Level {
    RelPath path;
    Verdict verdict;
    Exemption exemption;
    // A folder that a rule matches is still entered for the sake of a tracked path, or of one that
    // a `!` line names. The rule then applies to its other entries.
    Verdict own;
    Verdict own_unless_tracked;
    Verdict held;
    // The rule that a `!` line has lifted from this folder or from one above it.
    Reason lifted = Reason::kNone;
    bool used_index = false;  // for this path or for a folder above it
    std::shared_ptr<const TreeFacts::Folder>
        facts;                                     // null for what is no folder, or is not entered
    std::shared_ptr<const Repository> repository;  // that its entries are in; null if not bound
    std::shared_ptr<GuardedPaths> guarded;         // by a repository that starts here
  };

  Judge(std::shared_ptr<const Compiled> compiled, std::shared_ptr<TreeFacts> facts)
      : rules_(std::move(compiled)), facts_(std::move(facts)) {}

  Level judge(const RelPath& path, EntryType type) {
    const Lock lock(mutex_);
    const uint64_t generation = facts_ ? facts_->generation() : 0;
    if (std::exchange(generation_, generation) != generation) checked_ = 0;
    size_t kept = 0;
    for (; kept < above_.size() && above_[kept].path.contains(path); ++kept) {
      const bool is_path = above_[kept].path == path;
      if (is_path && type != EntryType::kFolder && !path.is_root()) break;
      if (kept == checked_ && !still_holds(kept)) break;
      checked_ = std::max(checked_, kept + 1);
      if (is_path) return above_[kept];
    }
    above_.resize(kept);
    if (above_.empty()) above_.push_back(root());
    checked_ = above_.size();
    if (path.is_root()) return above_.front();

    const FoldedPath folded(path.str());
    const FoldedNames names = folded.names();
    for (;;) {
      const Level& parent = above_.back();
      if (!parent.verdict.goes_up()) return {.verdict = parent.verdict};
      const size_t depth = above_.size();
      const bool is_path = depth == names.size();
      if (is_path && type != EntryType::kFolder) return step(parent, path, names, type);
      const size_t end = path.str().find('/', parent.path.str().size() + 1);
      above_.push_back(step(parent, *RelPath::parse(path.str().substr(0, end)), names.first(depth),
                            EntryType::kFolder));
      checked_ = above_.size();
      if (is_path) return above_.back();
    }
  }

 private:
  // Whether a kept folder would be judged as before, given that those above it are. A mirror mount
  // looks again for every call, and this costs it far less than the judging.
  bool still_holds(size_t depth) const REQUIRES(mutex_) {
    const Level& level = above_[depth];
    if (level.used_index) return false;
    if (!level.facts) return true;
    if (level.guarded) return false;
    const auto around = depth == 0 ? nullptr : above_[depth - 1].repository;
    std::shared_ptr<const Repository> own;
    return facts_->folder(level.path, around.get(), own) == level.facts &&
           (own ? own : around) == level.repository;
  }

  Level root() const {
    Level level;
    if (!facts_) return level;
    level.facts = facts_->folder({}, nullptr, level.repository);
    if (const std::string& file = level.repository->record().top_ignored_by; !file.empty())
      level.own_unless_tracked = {Crossing::kExcluded, Reason::kGitIgnored, 0, 0, file};
    return level;
  }

  Verdict fixed_rule(const Level& parent, const RelPath& path, FoldedNames names,
                     EntryType type) const {
    if (is_secret_name(names.back())) return each_sides_own(Reason::kSecret);
    if (rules_->source.root_is_home && is_home_cache(names))
      return each_sides_own(Reason::kHomeCache);
    // A marker does not cross either, or the sandbox could plant one on the host.
    const bool is_dependency = type == EntryType::kFile
                                   ? names.size() > 1 && is_dependency_marker(path.name())
                                   : names.back() == kNodeModules;
    return is_dependency && parent.lifted == Reason::kNone ? each_sides_own(Reason::kDependencies)
                                                           : Verdict();
  }

  // git asks the innermost .gitignore first, and none outside the path's own work tree.
  Verdict git_rule(const Level& parent, const RelPath& path, bool is_folder) const
      REQUIRES(mutex_) {
    if (!parent.repository || parent.lifted != Reason::kNone) return {};
    const RepositoryRecord& record = parent.repository->record();
    std::optional<FoldedPath> spelled;
    Verdict verdict;
    const auto decides = [&](const IgnoreFile& file, size_t depth) {
      if (!spelled) spelled.emplace(record.prefix + path.str(), record.ignore_case);
      const auto match = file.match(spelled->names().subspan(depth), is_folder);
      if (!match || !match->ignored) return match.has_value();
      const bool is_bad = !match->outdated && match->line == 0;
      verdict = each_sides_own(match->outdated ? Reason::kOnceGitIgnored
                               : is_bad        ? Reason::kBadIgnoreFile
                                               : Reason::kGitIgnored);
      verdict.line = match->line;
      verdict.file = file.text().name;
      if (is_bad) verdict.note = file.text().problem;
      return true;
    };
    const size_t top = record.top.depth();
    const size_t outside = std::ranges::count(record.prefix, '/');
    for (size_t depth = above_.size(); depth-- > top;) {
      const std::optional<IgnoreFile>& file = above_[depth].facts->ignore_file;
      if (file && decides(*file, outside + depth)) return verdict;
    }
    for (const IgnoreFile& file : parent.repository->outer_files())
      if (decides(file, top + file.text().depth)) break;
    return verdict;
  }

  bool is_guarded(std::list<FoldedPath> GuardedPaths::*list, FoldedNames names,
                  EntryType type) const REQUIRES(mutex_) {
    return leads_to_any(rules_->guarded.*list, names, type) ||
           std::ranges::any_of(above_, [&](const Level& level) {
             return level.guarded && leads_to_any((*level.guarded).*list, names, type);
           });
  }

  Verdict held_rule(const Level& parent, const RelPath& path, FoldedNames names,
                    EntryType type) const REQUIRES(mutex_) {
    if (is_tool_file(names) || is_guarded(&GuardedPaths::hooks, names, type))
      return {Crossing::kHeld, Reason::kRunsAutomatically};
    if (parent.lifted != Reason::kDependencies &&
        is_unknown_dot_name(path.name(), type == EntryType::kFile))
      return {Crossing::kHeld, Reason::kDotName};
    return {};
  }

  Reason why_protected(FoldedNames names, EntryType type) const REQUIRES(mutex_) {
    if (is_version_control_name(names.back())) return Reason::kVersionControl;
    if (is_host_settings_name(names.back()) || is_guarded(&GuardedPaths::settings, names, type))
      return Reason::kHostSettings;
    return Reason::kNone;
  }

  // Reads the folder's facts. Returns whether a work tree starts there.
  bool enter(const Level& parent, Level& level) const {
    if (!facts_) return false;
    std::shared_ptr<const Repository> own;
    level.facts = facts_->folder(level.path, parent.repository.get(), own);
    level.repository = own ? own : parent.repository;
    if (level.facts->has_git_entry) {
      const GitSource::Guards guards = facts_->git().guards_at(level.path);
      level.guarded = std::make_shared<GuardedPaths>();
      level.guarded->add(guards.hook_paths, guards.protected_paths);
    }
    return own != nullptr;
  }

  // What .hermitignore says of one path.
  struct UserRule {
    const IgnorePatterns::Pattern* pattern = nullptr;
    bool leads_to_allowed = false;  // a `!` line names a path below it

    bool allows() const { return pattern != nullptr && pattern->negated; }
    // The rule that is left of the path's own and of its folder's. Only a line that spells out
    // that folder lifts the latter, so that `!*.sh` does not open every held folder.
    Verdict leaves(Verdict own, const Verdict& inherited) const {
      if (!inherited.comes_down() && !(allows() && pattern->is_anchored())) return inherited;
      return allows() ? Verdict() : std::move(own);
    }
  };

  // Sets the verdict if the path is each side's own.
  void judge_owner(const Level& parent, Level& level, FoldedNames names, EntryType type,
                   const UserRule& user) const REQUIRES(mutex_) {
    if (names.back() == ".git") {
      level.verdict = each_sides_own(Reason::kRepository);
      return;
    }
    const bool is_folder = type == EntryType::kFolder;
    Verdict fixed = fixed_rule(parent, level.path, names, type);
    if (user.pattern != nullptr && !user.allows()) {
      level.verdict = fixed.comes_down()
                          ? Verdict{Crossing::kExcluded, Reason::kIgnored, 0, user.pattern->line}
                          : fixed;
      return;
    }
    const Verdict ignored = git_rule(parent, level.path, is_folder);
    Verdict& untracked = level.own_unless_tracked;
    untracked =
        user.leaves(is_credential(names, is_folder) ? each_sides_own(Reason::kCredential) : ignored,
                    parent.own_unless_tracked);
    std::shared_ptr<const Repository> index;
    if (parent.repository && !untracked.comes_down()) {
      index = facts_->git().with_current_index(parent.repository, generation_);
      level.used_index = true;
      level.exemption.tracked = index->tracks(level.path, is_folder);
    }
    const bool passes = untracked.comes_down() || level.exemption.tracked || user.leads_to_allowed;

    if (is_folder && passes && (fixed.comes_down() || user.allows() || user.leads_to_allowed)) {
      if (enter(parent, level) && level.exemption.tracked) untracked = {};  // it is a submodule
      if (fixed.comes_down() && parent.lifted == Reason::kNone && level.facts &&
          level.facts->has_marker)
        fixed = each_sides_own(Reason::kDependencies);
    }
    for (const Reason rule :
         {fixed.reason, parent.own.reason, ignored.reason, parent.own_unless_tracked.reason})
      if (user.allows() && level.lifted == Reason::kNone) level.lifted = rule;

    level.own = user.leaves(std::move(fixed), parent.own);
    if (!level.own.comes_down() && !user.leads_to_allowed) {
      level.verdict = level.own;
    } else if (!passes) {
      level.verdict = untracked;
      if (index && untracked.note.empty()) level.verdict.note = index->record().problem;
    }
  }

  // A path is never less restricted than its folder.
  Level step(const Level& parent, const RelPath& path, FoldedNames names, EntryType type) const
      REQUIRES(mutex_) {
    const bool is_folder = type == EntryType::kFolder;
    const UserRule user{rules_->patterns.match(names, is_folder),
                        is_folder && rules_->patterns.allows_below(names)};
    Level level{.path = path, .lifted = parent.lifted, .used_index = parent.used_index};
    if (user.allows())
      level.exemption.allowed_line = user.pattern->line;
    else if (parent.lifted != Reason::kNone)
      level.exemption.allowed_line = parent.exemption.allowed_line;
    const auto decide = [&](Verdict verdict) {
      level.verdict = std::move(verdict);
      level.verdict.depth = names.size();
    };

    judge_owner(parent, level, names, type, user);
    const bool below_protected = parent.verdict.crossing == Crossing::kProtected;
    if (!level.verdict.goes_up()) {
      level.verdict.depth = names.size();
    } else if (const Reason why = below_protected ? Reason::kNone : why_protected(names, type);
               why != Reason::kNone) {
      decide({Crossing::kProtected, why});
    } else if (below_protected || parent.verdict.crossing == Crossing::kHeld) {
      level.verdict = parent.verdict;
    } else {
      level.held = user.leaves(held_rule(parent, path, names, type), parent.held);
      if (!level.held.comes_down() && !user.leads_to_allowed) decide(level.held);
    }
    return level;
  }

  const std::shared_ptr<const Compiled> rules_;
  const std::shared_ptr<TreeFacts> facts_;
  Mutex mutex_;
  uint64_t generation_ GUARDED_BY(mutex_) = 0;
  std::vector<Level> above_ GUARDED_BY(mutex_);  // from the root down
  size_t checked_ GUARDED_BY(mutex_) = 0;        // how many of them hold in this generation
};

Rules::EntryType Rules::type_of(uint32_t mode) {
  if (S_ISDIR(mode)) return EntryType::kFolder;
  return S_ISLNK(mode) ? EntryType::kSymlink : EntryType::kFile;
}

Rules::Rules() : Rules(std::make_shared<Compiled>(), nullptr) {}

Rules::Rules(std::shared_ptr<const Compiled> compiled, std::shared_ptr<TreeFacts> facts)
    : compiled_(std::move(compiled)),
      facts_(std::move(facts)),
      judge_(std::make_shared<Judge>(compiled_, facts_)) {}

Result<Rules> Rules::compile(RuleSet source, std::shared_ptr<TreeFacts> facts) {
  auto compiled = std::make_shared<Compiled>();
  compiled->patterns = TRY(IgnorePatterns::parse(source.ignore_text).within(".hermitignore"));
  compiled->guarded.add(source.hook_paths, source.protected_paths);
  compiled->source = std::move(source);
  return Rules(std::move(compiled), std::move(facts));
}

Rules Rules::bound_to(std::shared_ptr<PinnedTree> tree) const {
  if (facts_) return *this;
  return {compiled_, std::make_shared<TreeFacts>(std::move(tree),
                                                 std::make_shared<SummarySource>(source().git))};
}

Result<Rules> Rules::allowing(const std::vector<RelPath>& paths) const {
  if (paths.empty()) return *this;
  RuleSet wider = source();
  for (const RelPath& path : paths) wider.ignore_text += "\n!" + IgnorePatterns::quote(path);
  return compile(std::move(wider), facts_);
}

const RuleSet& Rules::source() const { return compiled_->source; }

bool Rules::wants_git_history() const {
  const auto* pattern = compiled_->patterns.match(FoldedPath(".git").names(), true);
  // A wide line such as `!*/` is not meant to send every earlier commit.
  return pattern != nullptr && pattern->negated && pattern->name == ".git";
}

void Rules::look_again() const {
  if (facts_) facts_->begin_generation();
}

Verdict Rules::judge(const RelPath& path, EntryType type, const IsGitFolder& is_git) const {
  Verdict verdict = judge_->judge(path, type).verdict;
  if (!is_git || !verdict.goes_up()) return verdict;
  const std::vector<std::string_view> names = path.names();
  const size_t folders = verdict.crossing == Crossing::kProtected ? verdict.depth
                         : type == EntryType::kFolder             ? names.size() + 1
                                                                  : names.size();
  RelPath folder;
  for (size_t depth = 0; depth < folders; ++depth) {
    if (depth > 0) folder = *folder.child(names[depth - 1]);
    if (is_git(folder))
      return {Crossing::kProtected, Reason::kVersionControl, static_cast<uint16_t>(depth)};
  }
  return verdict;
}

bool Rules::crosses_untracked(const RelPath& path, EntryType type) const {
  const Judge::Level level = judge_->judge(path, type);
  return level.verdict.comes_down() && !level.used_index;
}

Verdict Rules::judge_link(const RelPath& path, std::string_view target,
                          const IsGitFolder& is_git) const {
  Verdict own = judge(path, EntryType::kSymlink, is_git);
  if (!own.comes_down()) return own;
  Verdict refused{Crossing::kProtected, Reason::kLinkToGuarded,
                  static_cast<uint16_t>(path.depth())};
  const auto reached = link_destination(path, target);
  if (!reached) return refused;

  // No line of .hermitignore, and no other rule, may hide that the target is in a repository.
  static const Rules kAllowAll = *compile({"!*"});
  if (!kAllowAll.judge(*reached, EntryType::kFolder, is_git).comes_down()) return refused;
  // The target may turn out to be of either type.
  const Verdict as_file = judge(*reached, EntryType::kFile, is_git);
  const Verdict as_folder = judge(*reached, EntryType::kFolder, is_git);
  if (as_folder.crossing == Crossing::kProtected) return refused;
  const bool is_plain_dot_file =
      as_folder.reason == Reason::kDotName && as_folder.depth == reached->depth();
  if (as_file.comes_down() && (as_folder.comes_down() || is_plain_dot_file)) return {};
  if (exemption(path, EntryType::kSymlink).allowed_line != 0) return {};
  refused.crossing = Crossing::kHeld;
  return refused;
}

Rules::Exemption Rules::exemption(const RelPath& path, EntryType type) const {
  return judge_->judge(path, type).exemption;
}

bool Rules::is_tracked(const RelPath& path, EntryType type) const {
  const auto repository = judge_->judge(path.parent(), EntryType::kFolder).repository;
  if (!repository) return false;
  const auto index = facts_->git().with_current_index(repository, facts_->generation());
  return index->tracks(path, type == EntryType::kFolder);
}

Digest Rules::fingerprint(const RelPath& folder) const {
  const auto facts = judge_->judge(folder, EntryType::kFolder).facts;
  return facts ? facts->fingerprint : Digest();
}

Result<Rules::SandboxEdit> Rules::begin_sandbox_edit(const RelPath& path) const {
  if (!facts_ || path.name() != kGitIgnoreName) return nullptr;
  return facts_->git().begin_edit(path);
}

}  // namespace hermitfs
