#pragma once

// The kernel's list of mounts. Nothing here calls into a hermitfs mount, so none of it waits for a
// daemon or a sandbox.

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/rel_path.h"
#include "base/result.h"

namespace hermitfs {

struct MountEntry {
  std::string device;  // "major:minor"; unique while the filesystem lives
  std::string root;    // the filesystem's folder that shows here: "/" except in a bind mount
  std::string mountpoint;
  std::string type;
  std::optional<uid_t> owner;  // of a FUSE mount

  bool is_hermitfs() const { return type == "fuse.hermitfs"; }
};

struct Location {
  std::string path;                 // absolute
  std::optional<MountEntry> mount;  // the hermitfs mount that it lies in
  RelPath inside;                   // its place in that mount's workspace
};

class MountTable {
 public:
  static Result<MountTable> read(const char* mountinfo = "/proc/self/mountinfo");

  // The topmost mount at exactly this resolved path, or null.
  const MountEntry* at(std::string_view path) const;
  // Whether this resolved path is a hermitfs mountpoint or lies below one.
  bool is_in_hermitfs(const std::string& path) const;
  // As realpath(3) down to a hermitfs mountpoint, and lexically from there on.
  Result<Location> locate(const std::string& path) const;

 private:
  std::vector<MountEntry> entries_;
};

}  // namespace hermitfs
