#include "git/inbound.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"

namespace hermitfs::git {
namespace {

// Puts a subfolder's commits onto the host's trees.
class Grafter {
 public:
  Grafter(Store& store, const Repository& target, Id empty_tree)
      : store_(store), target_(target), empty_tree_(std::move(empty_tree)) {}

  Status graft(const Commit& commit) {
    Ids parents;
    for (const Id& parent : commit.parents) parents.push_back(store_.to_host(parent));
    const Id surroundings = TRY(choose_surroundings(parents));
    const Id tree = TRY(replace(surroundings, store_.state.prefix, commit.tree));
    store_.pair(TRY(target_.write_object("commit", commit.rewritten(tree, parents))), commit.id);
    return {};
  }

 private:
  // The commit that gives all outside the subfolder. For a merge, it is the side that changed that.
  Result<Id> choose_surroundings(const Ids& parents) const {
    if (parents.size() < 2) return parents.empty() ? empty_tree_ : parents[0];
    const Result<Id> base = target_.line({"merge-base", parents[0], parents[1]});
    if (!base) return parents[0];
    const Id before = TRY(replace(*base, store_.state.prefix, empty_tree_));
    const Id after = TRY(replace(parents[0], store_.state.prefix, empty_tree_));
    return parents[before == after ? 1 : 0];
  }

  // `tree` with `subtree` at `prefix`.
  Result<Id> replace(const Id& tree, std::string_view prefix, const Id& subtree) const {
    if (prefix.empty()) return subtree;
    const std::string_view name = prefix.substr(0, prefix.find('/'));
    std::vector<std::string> entries =
        split_records(TRY(target_.run({"ls-tree", "-z", "--full-tree", tree})), '\0');
    constexpr std::string_view kFolder = "040000 tree ";
    Id inner = empty_tree_;
    std::erase_if(entries, [&](const std::string& entry) {
      const size_t tab = entry.find('\t');
      if (entry.substr(tab + 1) != name) return false;
      if (entry.starts_with(kFolder)) inner = entry.substr(kFolder.size(), tab - kFolder.size());
      return true;
    });
    inner = TRY(replace(inner, prefix.substr(name.size() + 1), subtree));
    if (inner != empty_tree_) entries.push_back(fmt::format("{}{}\t{}", kFolder, inner, name));
    return target_.line({"mktree", "-z", "--missing"}, {.input = join_records(entries, '\0')});
  }

  Store& store_;
  const Repository& target_;
  const Id empty_tree_;
};

// Those of the store's commits that `target` has.
Result<std::set<Id>> shared_with(const Store& store, const Repository& target, const Ids& ids) {
  Ids translated;
  translated.reserve(ids.size());
  for (const Id& id : ids) translated.push_back(store.to_host(id));
  const std::set<Id> found = TRY(target.existing(translated));
  std::set<Id> shared;
  for (const Id& id : ids)
    if (found.contains(store.to_host(id))) shared.insert(id);
  return shared;
}

Status copy_objects(const Store& store, const Repository& target, const Ids& objects) {
  const UniqueFd pack = TRY(store.temporary_file());
  TRY(store.repository().run({"pack-objects", "-q", "--stdout", "--delta-base-offset"},
                             {.input = join_records(objects), .output_fd = pack.get()}));
  ::lseek(pack.get(), 0, SEEK_SET);
  TRY(target.run({"index-pack", "--stdin", "--fsck-objects"}, {.input_fd = pack.get()}));
  return {};
}

}  // namespace

Result<Id> copy_commits(Store& store, const Repository& target, const Id& tip) {
  Ids revisions = {tip};
  for (const Id& id : TRY(shared_with(store, target, store.state.sent)))
    revisions.push_back('^' + id);
  Ids fresh = TRY(store.repository().rev_list({"--topo-order", "--reverse"}, revisions));
  const std::set<Id> shared = TRY(shared_with(store, target, fresh));
  std::erase_if(fresh, [&](const Id& id) { return shared.contains(id); });
  for (const Id& id : shared) revisions.push_back('^' + id);

  const bool is_subfolder = !store.state.prefix.empty();
  const std::vector<Commit> commits = TRY(store.repository().read_commits(fresh));
  for (const Commit& commit : commits) {
    const bool is_base = is_subfolder && std::ranges::count(store.state.sent, commit.id) > 0;
    if (is_base || (store.shallow.contains(commit.id) && !commit.parents.empty()))
      return Error{ENOENT, fmt::format("the sandbox's history starts at the commit {}, which this "
                                       "repository lacks; fetch into the one that it came from",
                                       store.to_host(commit.id))};
  }

  Ids objects = TRY(store.repository().rev_list(
      {"--objects", "--no-object-names", "--missing=allow-any"}, revisions));
  if (is_subfolder) {
    const std::set<Id> replaced(fresh.begin(), fresh.end());
    std::erase_if(objects, [&](const Id& id) { return replaced.contains(id); });
  }
  if (!objects.empty()) TRY(copy_objects(store, target, objects));
  if (is_subfolder && !commits.empty()) {
    Grafter grafter(store, target, TRY(target.empty_tree()));
    for (const Commit& commit : commits) TRY(grafter.graft(commit));
    TRY(store.save());
  }
  return store.to_host(tip);
}

Result<GitRefs> offer_refs(Store& store, const Tips& tips, const Repository* target) {
  const bool is_subfolder = !store.state.prefix.empty();
  if (is_subfolder && target && target->git_dir.empty())
    return Error{EINVAL, "the sandbox has a subfolder of a repository; run git in that repository"};
  GitRefs offered{.exists = true, .branch = tips.branch};
  for (const auto& [name, id] : tips.ids) {
    // An annotated tag would have to be written anew too.
    const bool copies = is_subfolder && target;
    if (copies && name.starts_with("refs/tags/")) continue;
    if (copies) TRY(copy_commits(store, *target, id));
    offered.refs.push_back({name, store.to_host(id)});
  }
  return offered;
}

Status copy_offered(Store& store, const Repository& target, const std::vector<GitRef>& refs) {
  if (!store.state.prefix.empty()) return {};
  for (const GitRef& ref : refs) {
    // Only what the store's tips reach has passed every check.
    const Id tip = store.tips.id_of(ref.name);
    if (!is_id(ref.id) || tip.empty() || !store.repository().is_ancestor(ref.id, tip))
      return Error{EAGAIN, short_name(ref.name) + " has just changed in the sandbox; try again"};
    TRY(copy_commits(store, target, ref.id));
  }
  return {};
}

Result<std::vector<std::string>> refs_not_home(const Store& store, const Repository& host,
                                               const Tips& tips) {
  Ids made = tips.all_ids();
  std::erase_if(made, [&](const Id& id) { return std::ranges::count(store.state.sent, id) > 0; });
  std::set<Id> waiting(made.begin(), made.end());
  const std::set<Id> shared = TRY(shared_with(store, host, made));
  Ids copies;
  for (const Id& id : shared) copies.push_back(store.to_host(id));
  const Ids listed = TRY(host.rev_list({"--not", "--all", "--not"}, copies));
  const std::set<Id> unreachable(listed.begin(), listed.end());
  for (const Id& id : shared)
    if (!unreachable.contains(store.to_host(id))) waiting.erase(id);

  std::vector<std::string> refs;
  for (const auto& [name, id] : tips.ids)
    if (waiting.contains(id) && (name != "HEAD" || tips.branch.empty())) refs.push_back(name);
  return refs;
}

}  // namespace hermitfs::git
