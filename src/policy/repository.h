#pragma once

// What git knows about one work tree, as far as that decides what git ignores. Nothing here touches
// a disk.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/fields.h"
#include "base/rel_path.h"
#include "policy/ignore_patterns.h"

namespace hermitfs {

inline constexpr std::string_view kGitIgnoreName = ".gitignore";

// A file of ignore patterns, in each version that counts.
struct IgnoreText {
  std::string name;    // printable
  uint32_t depth = 0;  // of its folder in the work tree, for a file above the workspace
  std::string current;
  std::vector<std::string> earlier;  // that a sandbox has replaced; see policy/ignore_edits.h
  std::string problem;               // why it cannot be read, if it cannot
  HERMITFS_FIELDS(name, depth, current, earlier, problem)
  bool operator==(const IgnoreText&) const = default;

  bool empty() const { return current.empty() && earlier.empty() && problem.empty(); }
  size_t size() const;
};

// An IgnoreText, ready to be matched. A version that cannot be used ignores everything.
class IgnoreFile {
 public:
  struct Match {
    bool ignored = false;   // if not, every version has a `!` line for the path
    bool outdated = false;  // only an earlier version ignores it
    uint32_t line = 0;      // 0 if the file cannot be used
  };

  IgnoreFile(IgnoreText text, bool ignore_case);

  const IgnoreText& text() const { return text_; }
  // The strictest answer of all versions. Nothing leaves the path to the files of lower rank.
  // `path` starts at the file's folder, and is folded if case is ignored.
  std::optional<Match> match(FoldedNames path, bool is_folder) const;

 private:
  IgnoreText text_;
  std::vector<std::optional<IgnorePatterns>> versions_;  // the current one first
};

// A work tree in the workspace, or the one around it. Outside any repository, the workspace counts
// as one that tracks nothing.
struct RepositoryRecord {
  RelPath top;         // in the workspace
  std::string prefix;  // leads from the work tree's top to the workspace, and ends in "/" if at all
  bool ignore_case = false;
  // The .gitignore files above the workspace, info/exclude and the user's, by falling rank.
  std::vector<IgnoreText> outer_files;
  std::string top_ignored_by;  // the name of a file that ignores the workspace as a whole
  // Paths below `top`, each followed by a NUL. One that ends in "/"
  // stands for all below it, and "/" for every path.
  std::string tracked;
  std::string problem;  // why the tracked paths are unknown, if they are
  HERMITFS_FIELDS(top, prefix, ignore_case, outer_files, top_ignored_by, tracked, problem)
  bool operator==(const RepositoryRecord&) const = default;
};

class Repository {
 public:
  explicit Repository(RepositoryRecord record);
  Repository(const Repository&) = delete;
  Repository& operator=(const Repository&) = delete;

  const RepositoryRecord& record() const { return record_; }
  const std::vector<IgnoreFile>& outer_files() const { return outer_files_; }
  // Whether git tracks this path of the workspace, or with `is_folder` anything below it.
  bool tracks(const RelPath& path, bool is_folder) const;

 private:
  std::string_view tracked_at(uint32_t offset) const {
    return &(record_.ignore_case ? folded_ : record_.tracked)[offset];
  }
  // Empty if there is none.
  std::string_view first_tracked_from(std::string_view path) const;

  const RepositoryRecord record_;
  std::vector<IgnoreFile> outer_files_;
  std::string folded_;             // record_.tracked, if case is ignored
  std::vector<uint32_t> tracked_;  // offsets into one of the two, in the order of the paths' bytes
  bool has_whole_folders_ = false;
};

// Shortens a list like RepositoryRecord::tracked to at most `limit` bytes, but no less than "/", by
// naming folders in place of their paths. It then covers more paths, and never fewer.
std::string shorten_tracked(std::string tracked, size_t limit);

}  // namespace hermitfs
