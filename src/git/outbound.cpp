#include "git/outbound.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "policy/symlink_rule.h"

namespace hermitfs::git {
namespace {

class Packer {
 public:
  Packer(Store& store, const Repository& source, const Exclusions& exclusions)
      : store_(store), source_(source), exclusions_(exclusions) {}

  Result<Shipment> run(const Id& commit, Depth depth, const Ids& known) {
    present_.insert(known.begin(), known.end());
    const Ids fresh = TRY(select_commits(commit, depth, known));
    if (!fresh.empty()) TRY(pack(TRY(source_.read_commits(fresh)), known));
    shipment_.tip = store_.to_sandbox(commit);
    store_.pair(commit, shipment_.tip);
    store_.note_sent(shipment_.tip);
    return std::move(shipment_);
  }

 private:
  bool is_subfolder() const { return !store_.state.prefix.empty(); }

  // Parents first.
  Result<Ids> select_commits(const Id& commit, Depth depth, const Ids& known) const {
    if (present_.contains(store_.to_sandbox(commit))) return Ids();
    if (depth == Depth::kTipOnly) return Ids{commit};
    Ids revisions = {commit};
    for (const Id& id : known) revisions.push_back('^' + store_.to_host(id));
    Ids fresh = TRY(source_.rev_list({"--ignore-missing", "--topo-order", "--reverse"}, revisions));
    // It is older than the sandbox's first commit.
    if (fresh.empty()) fresh.push_back(commit);
    return fresh;
  }

  Status pack(const std::vector<Commit>& commits, const Ids& known) {
    empty_tree_ = TRY(source_.empty_tree());
    const Id fallback_base = known.empty() ? Id() : store_.to_host(known.front());
    TRY(find_trees(commits, fallback_base));

    Ids objects;
    Ids rewritten;
    std::vector<std::pair<Id, Id>> steps;
    for (const Commit& commit : commits) {
      const Ids parents = parents_in_sandbox(commit);
      const Id& tree = tree_of(commit.id);
      const Id& base = tree_of(parents.empty() ? fallback_base : parents.front());
      steps.emplace_back(base, tree);
      objects.push_back(tree);
      if (is_subfolder()) {
        TRY(rewrite(commit, parents, rewritten));
        continue;
      }
      objects.push_back(commit.id);
      present_.insert(commit.id);
      if (parents.size() < commit.parents.size()) shipment_.shallow.insert(commit.id);
    }
    TRY(add_contents(steps, objects));
    shipment_.packs.push_back(TRY(pack_objects(store_, source_, objects)));
    if (!rewritten.empty())
      shipment_.packs.push_back(TRY(pack_objects(store_, store_.repository(), rewritten)));
    store_.state.partial |= shipment_.partial;
    store_.shallow.insert(shipment_.shallow.begin(), shipment_.shallow.end());
    return {};
  }

  // The workspace's tree in each commit, and in each that one may be compared with.
  Status find_trees(const std::vector<Commit>& commits, const Id& other) {
    std::set<Id> ids;
    if (!other.empty()) ids.insert(other);
    for (const Commit& commit : commits) {
      ids.insert(commit.id);
      ids.insert(commit.parents.begin(), commit.parents.end());
    }
    const std::set<Id> readable = TRY(source_.existing({ids.begin(), ids.end()}));
    std::string folder = store_.state.prefix;
    if (!folder.empty()) folder.pop_back();
    std::vector<std::string> names;
    names.reserve(readable.size());
    for (const Id& id : readable) names.push_back(fmt::format("{}:{}", id, folder));
    Ids trees = TRY(source_.resolve(names, "tree"));
    auto tree = trees.begin();
    for (const Id& id : readable) {
      if (!tree->empty()) trees_[id] = std::move(*tree);
      ++tree;
    }
    if (!is_subfolder() && !trees_.contains(commits.back().id))
      return Error{ENOENT, "git lacks the tree of " + commits.back().id};
    return {};
  }

  const Id& tree_of(const Id& commit) const {
    const auto found = trees_.find(commit);
    return found == trees_.end() ? empty_tree_ : found->second;
  }

  Ids parents_in_sandbox(const Commit& commit) const {
    Ids parents = commit.parents;
    std::erase_if(parents, [&](const Id& id) { return !present_.contains(store_.to_sandbox(id)); });
    return parents;
  }

  // A commit that changes nothing in the subfolder has no counterpart of its own.
  Status rewrite(const Commit& commit, const Ids& parents, Ids& written) {
    Ids images;
    for (const Id& parent : parents)
      if (const Id& image = store_.to_sandbox(parent); std::ranges::count(images, image) == 0)
        images.push_back(image);
    if (images.size() == 1 && tree_of(parents.front()) == tree_of(commit.id)) {
      store_.pair(commit.id, images.front());
      return {};
    }
    const Id image = TRY(
        store_.repository().write_object("commit", commit.rewritten(tree_of(commit.id), images)));
    store_.pair(commit.id, image);
    present_.insert(image);
    written.push_back(image);
    return {};
  }

  // Content that was ever at a path that stays home is left out under its other names too, unless
  // the newest commit has it at a path that crosses.
  Status add_contents(const std::vector<std::pair<Id, Id>>& steps, Ids& objects) {
    std::unordered_set<Id> withheld;
    std::unordered_set<Id> blobs;
    for (TreeEntry& entry : TRY(source_.diff_trees(steps))) {
      if (entry.mode == 0 || entry.mode == TreeEntry::kSubmodule) continue;
      if (S_ISDIR(entry.mode))
        objects.push_back(std::move(entry.id));
      else
        (exclusions_.stays_home(entry) ? withheld : blobs).insert(entry.id);
    }
    if (!withheld.empty())
      for (const TreeEntry& entry : TRY(source_.list_files(steps.back().second)))
        if (withheld.contains(entry.id) && !exclusions_.stays_home(entry)) {
          withheld.erase(entry.id);
          blobs.insert(entry.id);
        }
    std::erase_if(blobs, [&](const Id& id) { return withheld.contains(id); });
    // The host's may be a partial clone.
    const std::set<Id> available = TRY(source_.existing({blobs.begin(), blobs.end()}));
    shipment_.partial = !withheld.empty() || available.size() < blobs.size();
    objects.insert(objects.end(), available.begin(), available.end());
    return {};
  }

  Store& store_;
  const Repository& source_;
  const Exclusions& exclusions_;
  std::unordered_set<Id> present_;  // commits that the sandbox has or is getting, in its ids
  std::unordered_map<Id, Id> trees_;
  Id empty_tree_;
  Shipment shipment_;
};

}  // namespace

Result<Exclusions> Exclusions::read(Rules rules, const std::optional<Workspace>& workspace,
                                    bool mirror) {
  Exclusions exclusions;
  exclusions.rules_ = std::move(rules);
  exclusions.mirror_ = mirror;
  if (!workspace) return exclusions;
  exclusions.root_ = workspace->path;
  const Repository inside = workspace->from_inside();
  for (const std::string& entry : split_records(TRY(inside.run({"ls-files", "-z", "-t"})), '\0'))
    if (entry.starts_with("S ")) exclusions.skipped_.insert(entry.substr(2));
  // From the top: in a subfolder, older versions of git match attributes against the wrong path.
  const std::string filtered = TRY(workspace->repository.run(
      {"ls-files", "-z", "--", ":(attr:filter=lfs)", ":(attr:filter=git-crypt)"}));
  for (const std::string& path : split_records(filtered, '\0'))
    if (path.starts_with(workspace->prefix))
      exclusions.filtered_.insert(path.substr(workspace->prefix.size()));
  return exclusions;
}

std::pair<std::string, std::optional<std::string>> Exclusions::link_targets(
    const TreeEntry& entry) const {
  const Result<RelPath> path = RelPath::parse(entry.path);
  if (!S_ISLNK(entry.mode) || root_.empty() || !path) return {"", ""};
  std::error_code failure;
  const std::string target = std::filesystem::read_symlink(root_ + '/' + entry.path, failure);
  if (failure) return {"", ""};
  const std::optional<std::string> contained = contained_target(*path, target, root_);
  return {target, contained || mirror_ ? contained : target};
}

Verdict Exclusions::judge(const TreeEntry& entry) const {
  const Result<RelPath> path = RelPath::parse(entry.path);
  const uint32_t mode = entry.mode == TreeEntry::kSubmodule ? S_IFDIR : entry.mode;
  return path ? rules_.judge(*path, Rules::type_of(mode)) : Verdict{Crossing::kExcluded};
}

bool Exclusions::is_own_by_default(const TreeEntry& entry) const {
  const Verdict verdict = judge(entry);
  return !verdict.goes_up() && verdict.reason != Reason::kIgnored &&
         verdict.reason != Reason::kNone;
}

bool Exclusions::stays_home(const TreeEntry& entry) const {
  if (!judge(entry).goes_up()) return true;
  // It is outside a sparse checkout.
  if (struct stat found{};
      skipped_.contains(entry.path) && ::lstat((root_ + '/' + entry.path).c_str(), &found) != 0)
    return true;
  return !link_targets(entry).second;
}

bool Exclusions::is_hidden(const TreeEntry& entry) const {
  const auto [target, in_sandbox] = link_targets(entry);
  return target != in_sandbox || skipped_.contains(entry.path) || filtered_.contains(entry.path) ||
         stays_home(entry);
}

// With no window git looks for no new deltas, which would cost more time than they save.
Result<std::string> pack_objects(const Store& store, const Repository& source, const Ids& objects) {
  const UniqueFd file = TRY(store.temporary_file());
  TRY(source.run({"pack-objects", "-q", "--stdout", "--window=0", "--delta-base-offset"},
                 {.input = join_records(objects), .output_fd = file.get()}));
  ::lseek(file.get(), 0, SEEK_SET);
  const std::string answer =
      TRY(store.repository().line({"index-pack", "--stdin"}, {.input_fd = file.get()}));
  return "objects/pack/pack-" + answer.substr(answer.find('\t') + 1);
}

Result<Shipment> pack_commits(Store& store, const Repository& source, const Id& commit, Depth depth,
                              const Ids& known, const Exclusions& exclusions) {
  return Packer(store, source, exclusions).run(commit, depth, known);
}

std::string Checkout::hidden_paths() const {
  std::string text;
  for (const TreeEntry& entry : hidden) (text += entry.path) += '\0';
  return text;
}

std::string Checkout::hidden_entries() const {
  std::string text;
  for (const TreeEntry& entry : hidden)
    (text += fmt::format("{:o} {}\t{}", entry.mode, entry.id, entry.path)) += '\0';
  return text;
}

Result<Checkout> plan_checkout(const Store& store, const Id& commit, const Exclusions& exclusions) {
  std::vector<TreeEntry> files = TRY(store.repository().list_files(commit));
  Ids ids;
  ids.reserve(files.size());
  for (const TreeEntry& file : files) ids.push_back(file.id);
  const Ids found = TRY(store.repository().resolve(ids));

  Checkout checkout;
  for (size_t i = 0; i < files.size(); ++i) {
    const bool is_submodule = files[i].mode == TreeEntry::kSubmodule;
    const bool missing = !is_submodule && found[i].empty();
    checkout.partial |= missing;
    if (!missing && !is_submodule && exclusions.is_own_by_default(files[i]))
      checkout.only_committed.push_back(files[i].path);
    if (missing || exclusions.is_hidden(files[i]))
      checkout.hidden.push_back(std::move(files[i]));
    else if (is_submodule)
      checkout.submodules.push_back(std::move(files[i].path));
  }
  return checkout;
}

}  // namespace hermitfs::git
