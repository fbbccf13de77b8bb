#pragma once

// The rules' answer for one path, and how it is put to a person.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/fields.h"
#include "base/rel_path.h"

namespace hermitfs {

// How a path may cross, from the least restricted to the most.
enum class Crossing : uint8_t {
  kFree,
  kHeld,       // goes up; comes down only if the user says so
  kProtected,  // goes up; never comes down
  kExcluded,   // each side's own: it crosses in neither direction
};

// A baseline stores these numbers.
enum class Reason : uint8_t {
  kNone,
  kRepository,         // .git
  kSecret,             // .env, .ssh and the like
  kHomeCache,          // the home's caches and history
  kIgnored,            // by a line of .hermitignore
  kVersionControl,     // git metadata, .jj, .hg
  kHostSettings,       // .hermitignore, crabbox.yaml
  kRunsAutomatically,  // hooks, mise.toml and the like
  kLinkToGuarded,      // a symlink that leads to a path that does not come down
  kCredential,         // an untracked file with the usual name of a key
  kDependencies,       // node_modules, a Python environment, a cache
  kGitIgnored,
  kOnceGitIgnored,  // until a sandbox edited the .gitignore
  kBadIgnoreFile,   // a .gitignore that cannot be used might ignore it
  kDotName,
};

struct Verdict {
  Crossing crossing = Crossing::kFree;
  Reason reason = Reason::kNone;
  // The depth of the path that matched the rule: less than the path's own for a folder above it.
  uint16_t depth = 0;
  uint32_t line = 0;  // of .hermitignore for kIgnored, and of `file` for kGitIgnored
  std::string file;   // that git ignores it by; printable
  std::string note;   // what went wrong in reading that file, or in asking git; printable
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

// A printable word that a shell reads as `text`. It has quotes only if it needs them.
std::string shell_word(std::string_view text);

// These two name the first few of many paths: "a, b and 7 more", and the same ones as a shell's
// words, each after a space.
std::string name_some(std::span<const LeftOut> paths, size_t total);
std::string name_some(std::span<const RelPath> paths);
std::string quote_some(std::span<const LeftOut> paths);

}  // namespace hermitfs
