#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tree/pinned_tree.h"

namespace hermitfs {

// A depth-first walk in RelPath's order. The caller chooses the folders to enter, the first one
// included. It holds one folder's names for each level, and looks at an entry only in its turn.
class TreeWalk {
 public:
  struct Item {
    RelPath path;
    Attr attr;
    size_t level = 0;  // 0 for the entries of the first folder
  };

  explicit TreeWalk(PinnedTree& tree) : tree_(tree) {}

  // The folder's entries come next. With ENAMETOOLONG they still do, but for those whose paths
  // would be too long.
  Status enter(const RelPath& folder);
  // Passes over what is left of the folder that was entered last.
  void leave() { levels_.pop_back(); }
  // Nothing at the end. What has vanished is passed over. It fails only once the root is gone.
  Result<std::optional<Item>> next();

 private:
  struct Name {
    std::string name;
    uint32_t type = 0;  // as the folder has it, for an entry that cannot be stat-ed
  };
  struct Level {
    RelPath folder;
    std::vector<Name> rest;  // the next one last
  };

  PinnedTree& tree_;
  std::vector<Level> levels_;
};

// For a path that went, or became something else, between two calls.
inline bool has_vanished(int code) { return code == ENOENT || code == ENOTDIR || code == ELOOP; }

// Gives a folder's owner all rights to it, where `attr` shows that some are missing.
Status open_up_folder(PinnedTree& tree, const RelPath& folder, const Attr& attr);

// Deletes a file, or a folder with all that it holds, however deep or closed. It follows no link
// at or below `path`, and stops at another filesystem. It succeeds if nothing is there.
Status remove_tree(const std::string& path);

}  // namespace hermitfs
