#pragma once

#include <string>
#include <vector>

#include "base/fields.h"
#include "tree/attr.h"

namespace hermitfs::sync {

// Where a folder is, in terms that no spelling, bind mount or container changes.
struct Lineage {
  std::string boot_id;          // of the kernel; empty if it is unknown
  std::vector<FileId> folders;  // itself, then each one above it
  HERMITFS_FIELDS(boot_id, folders)

  // `path` has been through realpath. If it does not exist, it holds nothing.
  static Lineage of(const std::string& path);
  // Whether `other` is this folder, or lies below it.
  bool holds(const Lineage& other) const;
  bool overlaps(const Lineage& other) const { return holds(other) || other.holds(*this); }
};

}  // namespace hermitfs::sync
