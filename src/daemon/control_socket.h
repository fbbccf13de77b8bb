#pragma once

// Where a mount's control socket is: in the private state folder, named after the mount's device
// number, which stays the same through bind mounts and renames of the folders above.

#include <sys/types.h>

#include <string>

#include "base/result.h"
#include "base/unique_fd.h"

namespace hermitfs {

// A socket's file. It is not removed once a later mount has reused the device number.
class ControlSocket {
 public:
  Result<UniqueFd> listen(const std::string& device);
  // Call it while the listener is open, which keeps the file's inode number from being reused.
  void remove();

  // ENOENT or ECONNREFUSED if no daemon listens.
  static Result<UniqueFd> connect(const std::string& device);

 private:
  std::string path_;
  ino_t inode_ = 0;
};

}  // namespace hermitfs
