#pragma once

#include <string>
#include <vector>

#include "base/fields.h"
#include "tree/attr.h"

namespace hermitfs::sync {

// Where a folder is, by inode numbers, which no symlink, bind mount or container changes.
struct FolderLocation {
  std::string boot_id;          // of the kernel; empty if it is unknown
  std::vector<FileId> folders;  // itself, then each one above it
  HERMITFS_FIELDS(boot_id, folders)

  // `path` has been through realpath. If it does not exist, it contains nothing.
  static FolderLocation of(const std::string& path);
  // Whether `other` is this folder, or lies below it.
  bool contains(const FolderLocation& other) const;
  bool overlaps(const FolderLocation& other) const {
    return contains(other) || other.contains(*this);
  }
};

}  // namespace hermitfs::sync
