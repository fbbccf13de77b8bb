#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/rel_path.h"
#include "base/result.h"
#include "policy/folded_path.h"

namespace hermitfs {

// A file in gitignore syntax. One pattern costs at most its length
// times the path's, and most are never tried: they are indexed by name or by extension.
class IgnorePatterns {
 public:
  static constexpr size_t kMaxText = 1 << 20;
  static constexpr size_t kMaxLine = 8192;
  // Patterns such as `tmp*`, which end in neither a plain name nor a plain extension.
  static constexpr size_t kMaxUnindexed = 2000;

  enum class Dialect {
    kHermitignore,  // any letter case, and a file as any editor saves it
    kGit,
    kGitAnyCase,  // as with core.ignoreCase
  };

  struct Pattern {
    uint32_t line = 0;
    bool negated = false;
    bool folders_only = false;
    // For the folders above, from the root down; an empty one stands for any number of them.
    std::vector<std::string> folders;
    std::string name;

    bool is_anchored() const { return folders.empty() || !folders.front().empty(); }
  };

  static Result<IgnorePatterns> parse(std::string_view text,
                                      Dialect dialect = Dialect::kHermitignore);
  // The lines of a .gitignore that are neither blank nor comments, without their ends.
  static std::vector<std::string_view> git_lines(std::string_view text);
  // A printable pattern for `path`. A byte that cannot be typed becomes `?`.
  static std::string quote(const RelPath& path);

  // The last pattern that matches the path itself, or null. The folders above are not judged.
  const Pattern* match(FoldedNames path, bool is_folder) const;
  // Whether a `!` line spells out the way to a path below this folder.
  bool allows_below(FoldedNames folder) const;

 private:
  using Bucket = std::vector<Pattern>;  // in the file's order
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Index = std::unordered_map<std::string, Bucket, Hash, std::equal_to<>>;

  Bucket& bucket_for(const Pattern& pattern);

  Index by_name_;
  Index by_extension_;
  Bucket unindexed_;
  std::vector<std::vector<std::string>> allowed_ways_;  // the folders of anchored `!` lines
};

}  // namespace hermitfs
