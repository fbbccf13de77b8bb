#include "daemon/control_socket.h"

#include <fcntl.h>

#include <filesystem>

#include "base/io.h"
#include "base/unix_socket.h"
#include "base/xdg.h"

namespace hermitfs {
namespace {

constexpr const char* kSocketsFolder = "sockets";

// Held while a socket's file is made or removed, so that no daemon unlinks its successor's.
Result<UniqueFd> lock_sockets_folder(const std::string& path) {
  return open_locked(path, O_RDONLY | O_DIRECTORY);
}

}  // namespace

Result<UniqueFd> ControlSocket::listen(const std::string& device) {
  const std::string folder_path = TRY(state_home(kSocketsFolder));
  const UniqueFd folder = TRY(lock_sockets_folder(folder_path));
  ::unlinkat(folder.get(), device.c_str(), 0);
  UniqueFd socket = TRY(listen_at(folder_path + "/" + device));
  path_ = folder_path + "/" + device;
  inode_ = inode_at(path_);
  return socket;
}

void ControlSocket::remove() {
  const std::filesystem::path path = std::exchange(path_, {});
  if (path.empty()) return;
  const Result<UniqueFd> locked = lock_sockets_folder(path.parent_path());
  if (locked && inode_at(path) == inode_) ::unlink(path.c_str());
}

Result<UniqueFd> ControlSocket::connect(const std::string& device) {
  return connect_to(TRY(state_home_path()) + "/" + kSocketsFolder + "/" + device);
}

}  // namespace hermitfs
