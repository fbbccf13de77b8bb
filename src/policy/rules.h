#pragma once

// What may cross between the host and the sandbox: one set of rules for the seed, sync, `pull` and
// the mirror mount. Nothing here touches a disk; policy/workspace_rules.h reads the host's files.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/fields.h"
#include "base/rel_path.h"
#include "base/result.h"
#include "tree/attr.h"

namespace hermitfs {

// All that the rules depend on. The host makes it, and may send it to the agent.
struct RuleSet {
  std::string ignore_text;               // of the host's .hermitignore
  std::vector<RelPath> hook_paths;       // core.hooksPath, and where links to hooks lead
  std::vector<RelPath> protected_paths;  // what git's config includes, or .hermitignore links to
  bool root_is_home = false;             // the sandbox's root is its user's home
  HERMITFS_FIELDS(ignore_text, hook_paths, protected_paths, root_is_home)
  bool operator==(const RuleSet&) const = default;
};

// How a path may cross, from the least restricted to the most.
enum class Crossing : uint8_t {
  kFree,
  kHeld,       // goes up; comes down only if .hermitignore says so; read-only in a mirror mount
  kProtected,  // goes up; never comes down; read-only in a mirror mount
  kExcluded,   // crosses in neither direction; hidden in a mirror mount
};

enum class Reason : uint8_t {
  kNone,
  kRepository,         // .git
  kSecret,             // .env, .ssh and the like
  kHomeCache,          // the home's caches and history
  kIgnored,            // by a line of .hermitignore
  kVersionControl,     // git metadata, .jj, .hg
  kHostSettings,       // .hermitignore, crabbox.yaml
  kRunsAutomatically,  // hooks, .envrc and the like
  kLinkToGuarded,      // a symlink that leads to any of these
};

struct Verdict {
  Crossing crossing = Crossing::kFree;
  Reason reason = Reason::kNone;
  // The depth of the path that matched the rule: less than the path's own for a folder above it.
  uint16_t depth = 0;
  uint32_t line = 0;  // of .hermitignore, for kIgnored
  HERMITFS_FIELDS(crossing, reason, depth, line)
  bool operator==(const Verdict&) const = default;

  bool goes_up() const { return crossing != Crossing::kExcluded; }
  bool comes_down() const { return crossing == Crossing::kFree; }
};

// A path that did not cross, for a person to read. `why` and `allow` are printable.
struct LeftOut {
  RelPath path;
  std::string why;    // "it may hold secrets"
  std::string allow;  // the line of .hermitignore that would let it cross; empty if none can
  HERMITFS_FIELDS(path, why, allow)
  bool operator==(const LeftOut&) const = default;

  // `why`, with what would allow it.
  std::string reason() const;
  // One printable line with all three.
  std::string text() const;
};

// The result names the path that matched the rule, so all paths below one folder share it.
LeftOut explain(const RelPath& path, const Verdict& verdict);

// Where a symlink's relative target leads, ignoring other symlinks; nothing if it leaves the root.
std::optional<RelPath> link_destination(const RelPath& link, std::string_view target);

// Recognises a folder of git metadata by the names of marker entries, whatever their types:
// `objects` with `refs`, or `HEAD` with `commondir`.
class GitShape {
 public:
  static GitShape of_name(std::string_view name);
  static bool is_marker(std::string_view name) { return !of_name(name).empty(); }
  static GitShape of(const std::vector<Entry>& entries);

  void add_name(std::string_view name) { add(of_name(name)); }
  void add(GitShape other) { seen_ |= other.seen_; }
  bool is_git() const;
  bool empty() const { return seen_ == 0; }

 private:
  uint8_t seen_ = 0;
};

// Immutable, cheap to copy, and thread-safe. Letter case never matters.
class Rules {
 public:
  enum class EntryType : uint8_t {
    kFile,  // or a FIFO, socket or device
    kSymlink,
    kFolder,
    kGitFolder,  // a folder whose GitShape is git's, on either side or on both together
  };
  static EntryType type_of(uint32_t mode);
  using IsGitFolder = std::function<bool(const RelPath& folder)>;

  // The defaults alone.
  Rules();
  // Fails, naming the line, if .hermitignore is malformed or past a limit.
  static Result<Rules> compile(RuleSet source);
  const RuleSet& source() const;

  // For a walk from the root down, in which `parent` is the verdict on the folder that holds
  // `path`. For the root itself it is Verdict{}.
  Verdict judge_entry(const Verdict& parent, const RelPath& path, EntryType type) const;
  // For a path outside a walk. `is_git` is called for the root, each folder above the path, and the
  // path if it is a folder. Without it, git metadata is recognised only by the name `.git`.
  Verdict judge(const RelPath& path, EntryType type, const IsGitFolder& is_git = nullptr) const;
  // For a symlink on its way down, with a target from contained_target(): as judge(), and a link
  // to what would not come down does not come down either.
  Verdict judge_link(const RelPath& path, std::string_view target,
                     const IsGitFolder& is_git = nullptr) const;

 private:
  struct Compiled;
  explicit Rules(std::shared_ptr<const Compiled> compiled) : compiled_(std::move(compiled)) {}

  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace hermitfs
