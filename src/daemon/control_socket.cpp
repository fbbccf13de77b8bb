#include "daemon/control_socket.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <filesystem>

#include "base/io.h"
#include "base/xdg.h"
#include "sandbox/locks.h"

namespace hermitfs {
namespace {

constexpr const char* kSocketsFolder = "sockets";

// Held while a socket's file is made or removed, so that no daemon unlinks its successor's.
Result<UniqueFd> lock_sockets_folder(const std::string& path) {
  return open_locked(path, O_RDONLY | O_DIRECTORY);
}

// Goes through /proc/self/fd, since the state folder's path may not fit sun_path's 108 bytes.
Result<UniqueFd> socket_at(const UniqueFd& folder, const std::string& name,
                           int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  (proc_path(folder.get()) + "/" + name).copy(address.sun_path, sizeof address.sun_path - 1);
  UniqueFd socket = TRY(own_fd(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"));
  // bind() takes the new file's mode from here.
  ::fchmod(socket.get(), 0600);
  TRY(check_call(attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
                 "the control socket"));
  return socket;
}

ino_t inode_at(const std::string& path) {
  struct stat attributes {};
  return ::lstat(path.c_str(), &attributes) == 0 ? attributes.st_ino : 0;
}

}  // namespace

Result<UniqueFd> ControlSocket::listen(const std::string& device) {
  const std::string folder_path = TRY(state_home(kSocketsFolder));
  const UniqueFd folder = TRY(lock_sockets_folder(folder_path));
  ::unlinkat(folder.get(), device.c_str(), 0);
  UniqueFd socket = TRY(socket_at(folder, device, ::bind));
  path_ = folder_path + "/" + device;
  inode_ = inode_at(path_);
  TRY(check_call(::listen(socket.get(), SOMAXCONN), "the control socket"));
  return socket;
}

void ControlSocket::remove() {
  const std::filesystem::path path = std::exchange(path_, {});
  if (path.empty()) return;
  const Result<UniqueFd> locked = lock_sockets_folder(path.parent_path());
  if (locked && inode_at(path) == inode_) ::unlink(path.c_str());
}

Result<UniqueFd> ControlSocket::connect(const std::string& device) {
  const std::string path = TRY(state_home_path()) + "/" + kSocketsFolder;
  const UniqueFd folder =
      TRY(own_fd(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), path));
  return socket_at(folder, device, ::connect);
}

}  // namespace hermitfs
