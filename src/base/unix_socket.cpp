#include "base/unix_socket.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cstring>

#include "base/io.h"

namespace hermitfs {
namespace {

constexpr size_t kMaxPassedDescriptors = 3;

// Goes through /proc/self/fd, since the folder's path may not fit sun_path.
Result<UniqueFd> socket_at(const std::string& path, int flags,
                           int (*attach)(int, const sockaddr*, socklen_t)) {
  const size_t name = path.rfind('/') + 1;
  const UniqueFd folder = TRY(
      own_fd(::open((path.substr(0, name) + ".").c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC), path));
  const std::string short_path = proc_path(folder.get()) + "/" + path.substr(name);
  sockaddr_un address{.sun_family = AF_UNIX};
  if (short_path.size() >= sizeof address.sun_path) return os_error(path, ENAMETOOLONG);
  short_path.copy(address.sun_path, short_path.size());
  UniqueFd socket = TRY(own_fd(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0), "socket"));
  // bind() takes the new file's mode from here.
  ::fchmod(socket.get(), 0600);
  TRY(check_call(attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
                 path));
  return socket;
}

struct DescriptorMessage {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxPassedDescriptors * sizeof(int))> control{};
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

}  // namespace

Result<SocketPair> SocketPair::open() {
  std::array<int, 2> ends{};
  TRY(check_call(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "socketpair"));
  return SocketPair{UniqueFd(ends[0]), UniqueFd(ends[1])};
}

Result<UniqueFd> listen_at(const std::string& path) {
  UniqueFd socket = TRY(socket_at(path, SOCK_NONBLOCK, ::bind));
  TRY(check_call(::listen(socket.get(), SOMAXCONN), path));
  return socket;
}

Result<UniqueFd> connect_to(const std::string& path, int flags) {
  return socket_at(path, flags, ::connect);
}

Status send_descriptors(int socket, char byte, const std::vector<int>& descriptors) {
  if (descriptors.size() > kMaxPassedDescriptors) return os_error("sendmsg", EINVAL);
  DescriptorMessage message;
  message.byte = byte;
  const size_t size = descriptors.size() * sizeof(int);
  auto* const control = reinterpret_cast<cmsghdr*>(message.control.data());
  control->cmsg_len = CMSG_LEN(size);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  if (size > 0) std::memcpy(CMSG_DATA(control), descriptors.data(), size);
  message.header.msg_controllen = size > 0 ? CMSG_SPACE(size) : 0;
  return check_call(TEMP_FAILURE_RETRY(::sendmsg(socket, &message.header, MSG_NOSIGNAL)),
                    "sendmsg");
}

Result<ReceivedDescriptors> receive_descriptors(int socket) {
  DescriptorMessage message;
  const ssize_t got = TEMP_FAILURE_RETRY(::recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC));
  if (got <= 0) return os_error("recvmsg", got == 0 ? ECONNRESET : errno);
  ReceivedDescriptors received{.byte = message.byte};
  const cmsghdr* const control = CMSG_FIRSTHDR(&message.header);
  if (control == nullptr || control->cmsg_type != SCM_RIGHTS) return received;
  for (size_t at = CMSG_LEN(0); at + sizeof(int) <= control->cmsg_len; at += sizeof(int)) {
    int fd = -1;
    std::memcpy(&fd, &message.control[at], sizeof fd);
    received.descriptors.emplace_back(fd);
  }
  return received;
}

}  // namespace hermitfs
