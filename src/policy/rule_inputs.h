#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/rel_path.h"
#include "base/result.h"
#include "tree/attr.h"

namespace hermitfs {

// The host's files that something was made from, or would have been had they existed. It follows
// symlinks, as git does.
class RuleInputs {
 public:
  struct File {
    static File of(std::string path);
    bool operator==(const File&) const = default;

    std::string path;
    uint64_t link_inode = 0;  // if it is a symlink, which may lead nowhere yet
    uint64_t inode = 0;
    std::optional<Stamp> stamp;
    bool settled = true;  // any later change will move the stamp
  };

  const File& add(const std::filesystem::path& path) { return files_.emplace_back(File::of(path)); }
  // Adds the file, and reads it.
  Result<std::string> read(const std::filesystem::path& path, size_t limit);
  bool has(const std::filesystem::path& path) const;
  // It takes one stat call for each of the first `count`. False if there are no files.
  bool are_unchanged(size_t count = SIZE_MAX) const;

 private:
  std::vector<File> files_;
};

// Adds `path` to `guarded`, as spelled and as resolved, where that lies inside `root`.
void guard_path(const std::filesystem::path& root, const std::filesystem::path& path,
                std::vector<RelPath>& guarded);

}  // namespace hermitfs
