#pragma once

#include <optional>
#include <string>
#include <vector>

#include "command.h"
#include "daemon/mount_client.h"

namespace hermitfs {

// The `[DIR] [-- PATH...]` of the commands that work on the history.
class PathArguments {
 public:
  void declare_folder(Arguments& arguments) { arguments.folder_operand(folder_); }
  void declare(Arguments& arguments, const std::string& help);

  const std::string& folder() const { return folder_; }
  // A usage error, which shows the form with `--`, if DIR is no folder.
  Status check_folder(const std::string& command) const;
  Result<MountClient> find_mount(const std::string& command) const;
  // `folder` is where DIR lies in the workspace. A relative PATH starts there.
  Result<std::vector<RelPath>> paths(const RelPath& folder) const;

 private:
  std::string folder_;
  std::vector<std::string> paths_;
  bool takes_paths_ = false;
};

// The value of an option that names a step.
Result<std::optional<int64_t>> parse_step(const std::string& option,
                                          const std::optional<std::string>& text);

}  // namespace hermitfs
