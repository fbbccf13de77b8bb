#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tree/pinned_tree.h"

namespace hermitfs {

// A depth-first walk in RelPath's order. The caller chooses which folders to enter, starting with
// the top one. It keeps one folder's names for each level, and stats an entry when it returns it.
class TreeWalk {
 public:
  struct Item {
    RelPath path;
    Attr attr;
    size_t level = 0;  // 0 for the entries of the first folder
  };

  explicit TreeWalk(PinnedTree& tree) : tree_(tree) {}

  // Makes next() return the folder's entries. ENAMETOOLONG means that it will skip some, whose
  // paths would be too long.
  Status enter(const RelPath& folder);
  // Skips the rest of the folder that was entered last.
  void leave() { levels_.pop_back(); }
  // Empty at the end. Entries that have vanished are skipped. It fails only if the root is gone.
  Result<std::optional<Item>> next();

 private:
  struct Level {
    RelPath folder;
    // In one string, which keeps a huge folder small: each entry's d_type, its name and a NUL. The
    // type is for an entry that cannot be stat-ed.
    std::string names;
    std::vector<size_t> rest;  // where the names start, the next one last

    std::string_view name_at(size_t start) const { return &names[start]; }
  };

  PinnedTree& tree_;
  std::vector<Level> levels_;
};

// Whether `code` means that a path was removed, or changed its type, since it was listed.
inline bool has_vanished(int code) { return code == ENOENT || code == ENOTDIR || code == ELOOP; }

// The paths of a folder's entries, in the disk's order; none if it cannot be read. It follows
// symlinks, so use a PinnedTree for a workspace.
std::vector<std::filesystem::path> list_folder(const std::filesystem::path& folder);

// Makes `folder` and its parents with `mode`, as far as they are missing. ENOTDIR if something else
// has one of their names.
Status make_folders(PinnedTree& tree, const RelPath& folder, uint32_t mode);

// Gives a folder's owner all rights to it, where `attr` shows that some are missing.
Status grant_owner_access(PinnedTree& tree, const RelPath& folder, const Attr& attr);

// Deletes a file, or a folder with all that it holds, whatever their depth and permissions. It
// follows no symlink at or below `path`, and fails at a mount point. A missing path is no error.
Status remove_tree(const std::string& path);

}  // namespace hermitfs
