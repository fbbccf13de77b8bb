#pragma once

// What may cross between the host and the sandbox: one set of rules for the seed, sync, `pull` and
// the mirror mount. policy/workspace_rules.h makes them from the host's files.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/digest.h"
#include "base/fields.h"
#include "base/rel_path.h"
#include "base/result.h"
#include "policy/repository.h"
#include "policy/verdict.h"
#include "tree/attr.h"

namespace hermitfs {

class PinnedTree;
class TreeFacts;

// What the agent needs of the host's git, beside the .gitignore files in its own tree. It may be
// cut short to fit a message, since the host judges each change again.
struct GitSummary {
  struct EditedFile {
    RelPath folder;
    std::vector<std::string> earlier;  // versions of its .gitignore
    HERMITFS_FIELDS(folder, earlier)
    bool operator==(const EditedFile&) const = default;
  };

  // Each lists only those tracked paths that would otherwise be each side's own.
  std::vector<RepositoryRecord> repositories;
  std::vector<EditedFile> edited_files;
  Digest uncut;  // of the two before any cut, so that the summary changes whenever they do
  HERMITFS_FIELDS(repositories, edited_files, uncut)
  bool operator==(const GitSummary&) const = default;
};

// All that the rules depend on, but for the tree that they judge. The host makes it, and may send
// it to the agent.
struct RuleSet {
  std::string ignore_text;               // of the host's .hermitignore
  std::vector<RelPath> hook_paths;       // core.hooksPath, and where links to hooks lead
  std::vector<RelPath> protected_paths;  // what git's config includes, or .hermitignore links to
  bool root_is_home = false;             // the sandbox's root is its user's home
  GitSummary git;
  HERMITFS_FIELDS(ignore_text, hook_paths, protected_paths, root_is_home, git)
  bool operator==(const RuleSet&) const = default;
};

// Where a symlink's relative target leads, ignoring other symlinks; nothing if it leaves the root.
std::optional<RelPath> link_destination(const RelPath& link, std::string_view target);

// Recognises a folder of git metadata by the names of marker entries, whatever their types.
class GitShape {
 public:
  static GitShape of_name(std::string_view name);
  static bool is_marker(std::string_view name) { return !of_name(name).empty(); }
  static GitShape of(const std::vector<Entry>& entries);

  void add_name(std::string_view name) { add(of_name(name)); }
  void add(GitShape other) { seen_ |= other.seen_; }
  // As git asks: `HEAD`, with either `commondir` or both `objects` and `refs`.
  bool is_git() const;
  // `objects` and `refs`, which is all that git asks of the folder that a `commondir` names.
  bool is_common_folder() const;
  bool empty() const { return seen_ == 0; }

 private:
  uint8_t seen_ = 0;
};

// Whether an entry of this name decides how the rules judge the rest of its folder.
bool steers_rules(std::string_view name);

// Cheap to copy, and thread-safe. Letter case matters only where it does to git.
//
// Rules that are bound to a tree read its .gitignore files, and see its markers and repositories.
// They keep what they have read of a folder until look_again(), and share that with their copies.
class Rules {
 public:
  enum class EntryType : uint8_t {
    kFile,  // or a FIFO, socket or device
    kSymlink,
    kFolder,
  };
  static EntryType type_of(uint32_t mode);
  using IsGitFolder = std::function<bool(const RelPath& folder)>;

  // The defaults alone.
  Rules();
  // Fails, naming the line, if .hermitignore is malformed or past a limit.
  static Result<Rules> compile(RuleSet source, std::shared_ptr<TreeFacts> facts = nullptr);
  // These rules if they are bound already. Otherwise they know of git what source() says.
  Rules bound_to(std::shared_ptr<PinnedTree> tree) const;
  // These rules, as if .hermitignore ended in a `!` line for each of `paths`.
  Result<Rules> allowing(const std::vector<RelPath>& paths) const;
  const RuleSet& source() const;
  void look_again() const;
  // Whether .hermitignore has `!/.git`. No `.git` crosses as files, whatever it says.
  bool wants_git_history() const;

  // It is quickest for paths that come folder by folder, as in a walk. `is_git` says whether a
  // folder's GitShape is git's. It is called for the root, each folder above the path, and the path
  // if it is a folder. Without it, git metadata is recognised only by the name `.git`.
  Verdict judge(const RelPath& path, EntryType type, const IsGitFolder& is_git = nullptr) const;
  // Whether judge() lets the path come down, and would whatever git's index held.
  bool crosses_untracked(const RelPath& path, EntryType type) const;
  // For a symlink on its way down, with a target from contained_target(): as judge(), and a link
  // to what would not come down does not come down either.
  Verdict judge_link(const RelPath& path, std::string_view target,
                     const IsGitFolder& is_git = nullptr) const;

  // Why a path is not each side's own where a rule would make it so.
  struct Exemption {
    bool tracked = false;       // git tracks it, or a path below it
    uint32_t allowed_line = 0;  // a `!` line of .hermitignore matches it, or allows its folder
  };
  Exemption exemption(const RelPath& path, EntryType type) const;
  bool is_tracked(const RelPath& path, EntryType type) const;
  // Changes with the entries of the folder that steers_rules() names. Zero if it has none.
  Digest fingerprint(const RelPath& folder) const;

  // Call this before a path on the host is changed for the sandbox, and keep the result until the
  // change is made. No such change to a .gitignore then lets a path cross that did not.
  using SandboxEdit = std::shared_ptr<void>;
  Result<SandboxEdit> begin_sandbox_edit(const RelPath& path) const;

 private:
  struct Compiled;
  class Judge;
  Rules(std::shared_ptr<const Compiled> compiled, std::shared_ptr<TreeFacts> facts);

  std::shared_ptr<const Compiled> compiled_;
  std::shared_ptr<TreeFacts> facts_;  // null unless they are bound
  std::shared_ptr<Judge> judge_;
};

}  // namespace hermitfs
