#pragma once

// Where a mount's control socket is: in the private state folder, named after the mount's device
// number, which stays the same through bind mounts and renames of the folders above.

#include <sys/types.h>

#include <string>

#include "base/result.h"
#include "base/unique_fd.h"

namespace hermitfs {

// A socket's name. It is removed at the end, unless a later mount has the device number by then.
class ControlSocket {
 public:
  ControlSocket() = default;
  ControlSocket(const ControlSocket&) = delete;
  ControlSocket& operator=(const ControlSocket&) = delete;
  ~ControlSocket() { remove(); }

  Result<UniqueFd> listen(const std::string& device);
  // While the listener is still open, since that keeps its inode number from being used again.
  void remove();

  // ENOENT or ECONNREFUSED if no daemon listens.
  static Result<UniqueFd> connect(const std::string& device);

 private:
  std::string path_;
  ino_t inode_ = 0;
};

}  // namespace hermitfs
