#pragma once

#include <optional>
#include <string>

#include "command.h"
#include "daemon/mount_client.h"

namespace hermitfs {

// Which history a command means where no daemon can tell: that of `--source`, or of DIR's
// workspace.
class HistoryChoice {
 public:
  void declare(Arguments& arguments);
  // ENOENT if `--source` is given, and as hermitfs::find_mount() otherwise.
  Result<MountClient> find_mount(const std::string& folder) const;

  // `path` is resolved.
  Result<HistoryLocation> choose(const std::string& path);
  Result<HistoryLocation> choose_for_folder(const std::string& folder);
  // After a choice: whether that history has outlived its sandbox.
  bool is_kept() const { return !kept_id_.empty(); }
  // What another command needs to choose the same one; it may be empty.
  std::string flag() const;

 private:
  std::optional<std::string> source_;
  std::string kept_id_;
};

}  // namespace hermitfs
