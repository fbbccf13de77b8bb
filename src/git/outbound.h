#pragma once

// Commits on their way up: packed on the host, without the contents of what stays there.

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "git/store.h"
#include "policy/rules.h"

namespace hermitfs::git {

// Which tracked paths the sandbox does not have as git recorded them. Paths are the workspace's.
class Exclusions {
 public:
  // `workspace` may be absent. A mirror, unlike a seed, leaves out a link that leads outside.
  static Result<Exclusions> read(Rules rules, const std::optional<Workspace>& workspace,
                                 bool mirror);

  // Its content must not go up.
  bool stays_home(const TreeEntry& entry) const;
  // It is each side's own by a general rule, and not by a line of .hermitignore.
  bool is_own_by_default(const TreeEntry& entry) const;
  // The sandbox's git must not look at the file: it would see a change where there is none.
  bool is_hidden(const TreeEntry& entry) const;

  // Those that git LFS or git-crypt stores in another form.
  const std::set<std::string>& filtered() const { return filtered_; }

 private:
  Verdict judge(const TreeEntry& entry) const;
  // The target in the workspace, and the one that the sandbox gets, if it is a link.
  std::pair<std::string, std::optional<std::string>> link_targets(const TreeEntry& entry) const;

  Rules rules_;
  std::string root_;
  bool mirror_ = false;
  std::set<std::string> skipped_;  // have the skip-worktree bit on the host
  std::set<std::string> filtered_;
};

struct Shipment {
  Id tip;                          // in the sandbox's ids
  std::vector<std::string> packs;  // their paths in the store, without ".pack" or ".idx"
  std::set<Id> shallow;            // its commits whose parents the sandbox will lack
  bool partial = false;            // some contents were left out
};

// Packs these very objects into the store. Returns the pack's path, as in a Shipment.
Result<std::string> pack_objects(const Store& store, const Repository& source, const Ids& objects);

enum class Depth { kTipOnly, kAll };

// Packs `commit` of `source` into the store, for a sandbox that has the commits `known`.
Result<Shipment> pack_commits(Store& store, const Repository& source, const Id& commit, Depth depth,
                              const Ids& known, const Exclusions& exclusions);

// What the sandbox's index needs for one of the store's commits.
struct Checkout {
  std::vector<TreeEntry> hidden;  // get the skip-worktree bit
  // Those of `hidden` that do not cross as files, and whose content the store has all the same, as
  // after `git add -f` in the sandbox.
  std::vector<std::string> only_committed;
  std::vector<std::string> submodules;
  bool partial = false;  // the store lacks some contents

  // For `git update-index -z`, with --stdin and with --index-info.
  std::string hidden_paths() const;
  std::string hidden_entries() const;
};
Result<Checkout> plan_checkout(const Store& store, const Id& commit, const Exclusions& exclusions);

}  // namespace hermitfs::git
