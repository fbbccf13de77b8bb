#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "policy/rules.h"

namespace hermitfs {

// The rules of one folder on the host, from its .hermitignore and its git config. Thread-safe.
class WorkspaceRules {
 public:
  // `root` has been through realpath. It need not exist.
  WorkspaceRules(std::string root, bool root_is_home)
      : root_(std::move(root)), root_is_home_(root_is_home) {}

  // As the files stand now; it costs a few stat calls while they are unchanged. An unreadable or
  // malformed .hermitignore is an error, and nothing may cross until it is mended.
  Result<Rules> current();
  // Checks only .hermitignore, with one stat call. That is enough to tell what is excluded.
  Result<Rules> current_for_reading();

  // A file that the rules were made from, or would have been had it existed.
  struct InputFile {
    static InputFile of(std::string path);
    bool operator==(const InputFile&) const = default;

    std::string path;
    uint64_t link_inode = 0;  // if it is a symlink, which may lead nowhere yet
    uint64_t inode = 0;
    std::optional<Stamp> stamp;
    bool settled = true;  // any later change will move the stamp
  };

 private:
  Result<Rules> refreshed(size_t inputs_to_check);

  const std::string root_;
  const bool root_is_home_;

  Mutex mutex_;
  Rules rules_ GUARDED_BY(mutex_);
  // .hermitignore comes first. Empty if the rules must be read again.
  std::vector<InputFile> inputs_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs
