#include "git/fast_forward.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "base/text.h"
#include "policy/ignore_edits.h"
#include "policy/symlink_rule.h"
#include "tree/tree_walk.h"

namespace hermitfs::git {
namespace {

constexpr size_t kMaxRefusalsShown = 10;

bool entry_exists(const std::string& path) {
  struct stat found {};
  return ::lstat(path.c_str(), &found) == 0;
}

Verdict refused_link(const RelPath& path) {
  return {Crossing::kProtected, Reason::kLinkToGuarded, static_cast<uint16_t>(path.depth())};
}

}  // namespace

FastForward::FastForward(const Workspace& workspace, const Store& store, Rules rules, Id from,
                         Id to, std::vector<RelPath> accepted)
    : workspace_(workspace),
      store_(store),
      rules_(std::move(rules)),
      from_(std::move(from)),
      to_(std::move(to)),
      accepted_(std::move(accepted)) {}

Status FastForward::check(const std::string& mountpoint) {
  TRY(check_idle());
  TRY(read_changes());
  TRY(check_contents_came_down());
  TRY(judge_changes());
  TRY(check_rules(mountpoint));
  TRY(check_own_files());
  if (const auto tried = host_.run({"read-tree", "-n", "-m", "-i", old_tree_, to_}); !tried)
    return Error{tried.code(),
                 "they change a file that has a staged change here; unstage it with "
                 "`git restore --staged`, and try again (" +
                     tried.error().message + ")"};
  return {};
}

Status FastForward::check_idle() const {
  for (const char* name :
       {"MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply"})
    if (entry_exists(host_.git_dir + '/' + name))
      return Error{EBUSY, "a merge or a rebase is under way here; finish it, and try again"};
  return {};
}

Status FastForward::read_changes() {
  const Ids trees = TRY(host_.resolve({from_ + "^{tree}", to_ + "^{tree}"}));
  old_tree_ = from_.empty() ? TRY(host_.empty_tree()) : trees[0];
  for (TreeEntry& entry : TRY(host_.diff_trees({{old_tree_, trees[1]}}))) {
    if (S_ISDIR(entry.mode)) continue;
    if (!entry.path.starts_with(workspace_.prefix))
      return Error{EPERM, "they change " + printable(entry.path) + ", outside the workspace"};
    RelPath path = TRY(RelPath::parse(entry.path.substr(workspace_.prefix.size())));
    changes_.push_back({std::move(path), std::move(entry)});
  }
  return {};
}

// A tree can name content that stayed home. Checked out under another name, it would go up.
Status FastForward::check_contents_came_down() const {
  Ids ids;
  for (const Change& change : changes_) ids.push_back(change.after.id);
  const std::set<Id> known = TRY(store_.repository().existing(ids));
  for (const auto& [path, after, verdict] : changes_)
    if (after.mode != 0 && after.mode != TreeEntry::kSubmodule && !known.contains(after.id))
      return Error{EPERM, fmt::format("they give {} the content of a file that stays on the host",
                                      printable(path.str()))};
  return {};
}

Status FastForward::judge_changes() {
  std::map<RelPath, GitShape> shapes;
  for (const Change& change : changes_)
    for (RelPath path = change.path; change.after.mode != 0 && !path.is_root();
         path = path.parent())
      if (GitShape::is_marker(path.name())) shapes[path.parent()].add_name(path.name());
  for (auto& [folder, shape] : shapes)
    for (const char* name : {"HEAD", "objects", "refs", "commondir"})
      if (entry_exists(fmt::format("{}/{}/{}", workspace_.path, folder.str(), name)))
        shape.add_name(name);
  const Rules::IsGitFolder is_git = [&](const RelPath& folder) {
    const auto found = shapes.find(folder);
    return found != shapes.end() && found->second.is_git();
  };

  for (Change& change : changes_) {
    const uint32_t mode = change.after.mode == TreeEntry::kSubmodule ? S_IFDIR : change.after.mode;
    change.verdict = S_ISLNK(mode) ? TRY(judge_link(change, is_git))
                                   : rules_.judge(change.path, Rules::type_of(mode), is_git);
    if (change.verdict.comes_down() && change.after.mode != TreeEntry::kSubmodule)
      free_paths_.push_back(change.path);
  }
  return {};
}

Result<Verdict> FastForward::judge_link(const Change& change,
                                        const Rules::IsGitFolder& is_git) const {
  const std::string target = TRY(host_.run({"cat-file", "blob", change.after.id}));
  if (target.find('\0') != std::string::npos ||
      contained_target(change.path, target, workspace_.path) != target)
    return refused_link(change.path);
  const Verdict verdict = rules_.judge_link(change.path, target, is_git);
  if (!verdict.comes_down()) return verdict;

  // The target may pass through one of the host's own links.
  const std::filesystem::path root = workspace_.path;
  std::error_code failure;
  const std::filesystem::path reached =
      std::filesystem::weakly_canonical(root / change.path.parent().str() / target, failure);
  if (failure || !folder_contains(root, reached)) return refused_link(change.path);
  return rules_.judge_link(
      change.path, reached.lexically_relative(root / change.path.parent().str()).native(), is_git);
}

bool FastForward::is_accepted(const Change& change) const {
  return change.verdict.crossing != Crossing::kProtected &&
         std::ranges::any_of(accepted_,
                             [&](const RelPath& at) { return at.contains(change.path); });
}

bool FastForward::is_in_work_tree(const Change& change) const {
  const std::string path = workspace_.path + '/' + change.path.str();
  struct stat found {};
  if (::lstat(path.c_str(), &found) != 0) return change.after.mode == 0;
  if ((found.st_mode & S_IFMT) != (change.after.mode & S_IFMT)) return false;
  if (S_ISLNK(found.st_mode)) {
    std::error_code failure;
    return host_.run({"cat-file", "blob", change.after.id}).value_or({}) ==
           std::filesystem::read_symlink(path, failure).native();
  }
  return (found.st_mode & S_IXUSR) == (change.after.mode & S_IXUSR) &&
         host_.line({"hash-object", "--", path}).value_or({}) == change.after.id;
}

// The branch stays rather than move without such a file, which the next `git stash` or
// `git checkout` would then write unasked.
Status FastForward::check_rules(const std::string& mountpoint) const {
  std::string reasons;
  std::string operands = shell_quote(mountpoint) + " --";
  bool all_are_held = true;
  bool can_be_accepted = true;
  std::set<RelPath> named;
  for (const Change& change : changes_) {
    if (change.verdict.comes_down() || is_accepted(change)) continue;
    const LeftOut left = explain(change.path, change.verdict);
    // A file of the host's own would be tracked from then on, and its next edit would go up.
    const bool tracks_own = !change.verdict.goes_up() && change.after.mode != 0;
    if (named.contains(left.path) || (!tracks_own && is_in_work_tree(change))) continue;
    named.insert(left.path);
    can_be_accepted &= change.verdict.crossing != Crossing::kProtected;
    all_are_held &= change.verdict.crossing == Crossing::kHeld;
    operands += ' ' + shell_quote(left.path.str());
    if (named.size() > kMaxRefusalsShown) break;
    reasons += fmt::format("\n  {}: {}", printable(left.path.str()), left.why);
  }
  if (named.empty()) return {};
  // A named path comes as the sandbox has it now, which may be more than the commits hold.
  std::string advice =
      all_are_held ? "To see what would come, run: hermitfs diff " + printable(operands) + '\n'
                   : "";
  advice += can_be_accepted ? "To accept that, run: hermitfs pull --commits " + printable(operands)
                            : "Take that out of the commits in the sandbox, or review them and "
                              "merge them yourself";
  return Error{EPERM,
               fmt::format("they change what does not come to the host unasked:{}{}\n{}", reasons,
                           named.size() > kMaxRefusalsShown ? "\n  and more" : "", advice)};
}

// The host's entry is judged by its own type: `private/` ignores no file of that name.
Result<std::optional<RelPath>> FastForward::find_own_entry_in_the_way(PinnedTree& tree,
                                                                      const Change& change) const {
  const auto is_own = [this](const RelPath& path, const Attr& attr) {
    return !rules_.judge(path, Rules::type_of(attr.mode)).goes_up();
  };
  RelPath path = change.path;
  Result<Attr> attr = tree.stat(path);
  while (!attr && !path.is_root()) attr = tree.stat(path = path.parent());
  if (!attr || (attr->is_folder() && path != change.path)) return std::nullopt;
  if (is_own(path, *attr)) return is_in_work_tree(change) ? std::nullopt : std::optional(path);
  if (!attr->is_folder() || change.after.mode == TreeEntry::kSubmodule) return std::nullopt;

  TreeWalk walk(tree);
  TRY(walk.enter(path));
  while (const std::optional<TreeWalk::Item> item = TRY(walk.next())) {
    if (is_own(item->path, item->attr)) return item->path;
    if (item->attr.is_folder()) TRY(walk.enter(item->path));
  }
  return std::nullopt;
}

// Git would overwrite such an entry without a word, or start to track it, and then it would go up.
Status FastForward::check_own_files() const {
  const std::shared_ptr<PinnedTree> tree = TRY(PinnedTree::pin(workspace_.path));
  for (const Change& change : changes_) {
    if (change.after.mode == 0) continue;
    if (const std::optional<RelPath> own = TRY(find_own_entry_in_the_way(*tree, change)))
      return Error{EEXIST, fmt::format("they change {}, where the host has {} of its own; move "
                                       "that away, and try again",
                                       printable(change.path.str()),
                                       *own == change.path ? "a file" : printable(own->str()))};
  }
  return {};
}

// A .gitignore that the next `git stash` or `git restore` writes would pass for the user's edit.
Status FastForward::move_index() {
  for (const Change& change : changes_) {
    if (change.path.name() != kGitIgnoreName || is_in_work_tree(change)) continue;
    const auto text_in = [&](const Id& tree) {
      return host_.run({"cat-file", "blob", tree + ':' + change.after.path}).value_or({});
    };
    if (!only_adds_to(S_ISREG(change.after.mode) ? text_in(to_) : "", text_in(old_tree_)))
      return Error{EPERM, fmt::format("they make {} ignore less, and it has uncommitted changes; "
                                      "commit those in the sandbox or drop them, and try again",
                                      printable(change.path.str()))};
  }
  return move("-i");
}

Status FastForward::check_out() {
  std::ignore = host_.run({"update-index", "-q", "--refresh"});
  std::vector<Rules::SandboxEdit> edits;
  edits.reserve(changes_.size());
  for (const Change& change : changes_)
    edits.push_back(TRY(rules_.begin_sandbox_edit(change.path)));
  const Status moved = move("-u");
  if (moved) return moved;
  return Error{moved.code(), "a file here is in their way; commit it or move it, and try again (" +
                                 moved.error().message + ")"};
}

Status FastForward::move(const char* how) {
  TRY(host_.run({"read-tree", "-m", how, old_tree_, to_}));
  const auto moved =
      host_.run({"update-ref", "-m", "hermitfs pull --commits: fast-forward", "HEAD", to_, from_});
  if (!moved) std::ignore = host_.run({"read-tree", "-m", how, to_, old_tree_});
  TRY(moved);
  // Plumbing such as `git diff-index` would take the new entries for changed.
  std::ignore = host_.run({"update-index", "-q", "--refresh"});
  return {};
}

}  // namespace hermitfs::git
