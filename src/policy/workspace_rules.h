#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "policy/rules.h"

namespace hermitfs {

// The rules of one folder on the host, from its .hermitignore and its repository's config. For
// any thread.
class WorkspaceRules {
 public:
  // `root` has been through realpath. It need not exist.
  WorkspaceRules(std::string root, bool root_is_home)
      : root_(std::move(root)), root_is_home_(root_is_home) {}

  // As the files stand now; it costs a few stat calls while they are unchanged. An unreadable or
  // malformed .hermitignore is an error, and nothing may cross until it is mended.
  Result<Rules> current();
  // Costs one stat call, but is current only about what goes up.
  Result<Rules> current_for_reading();

  // A file that the rules were made from, or would have been had it existed.
  struct Source {
    static Source look(std::string path);
    bool operator==(const Source&) const = default;

    std::string path;
    uint64_t link_inode = 0;  // if it is a symlink, which may lead nowhere yet
    uint64_t inode = 0;
    std::optional<Stamp> stamp;
    bool settled = true;  // any later change will move the stamp
  };

 private:
  Result<Rules> refreshed(size_t sources_to_check);

  const std::string root_;
  const bool root_is_home_;

  std::mutex mutex_;  // guards the rest
  Rules rules_;
  std::vector<Source> sources_;  // .hermitignore first; empty if they must be read again
};

}  // namespace hermitfs
