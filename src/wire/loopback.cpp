#include "wire/loopback.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "base/io.h"

namespace hermitfs {
namespace {

// A port that is free for IPv4 may be taken for IPv6.
constexpr int kFreePortAttempts = 16;

Result<UniqueFd> new_stream_socket(int family) {
  return own_fd(::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket");
}

// `call` is bind(2) or connect(2).
int call_with_loopback(int (*call)(int, const sockaddr*, socklen_t), int socket, int family,
                       uint16_t port) {
  const sockaddr_in four{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  const sockaddr_in6 six{AF_INET6, htons(port), 0, in6addr_loopback};
  return family == AF_INET ? call(socket, reinterpret_cast<const sockaddr*>(&four), sizeof four)
                           : call(socket, reinterpret_cast<const sockaddr*>(&six), sizeof six);
}

Result<UniqueFd> listen_with_family(int family, uint16_t port) {
  UniqueFd socket = TRY(new_stream_socket(family));
  const int on = 1;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  TRY(check_call(call_with_loopback(::bind, socket.get(), family, port), "bind"));
  TRY(check_call(::listen(socket.get(), SOMAXCONN), "listen"));
  return socket;
}

Result<LoopbackListener> listen_with_both_families(uint16_t port) {
  UniqueFd four = TRY(listen_with_family(AF_INET, port));
  sockaddr_in bound{};
  socklen_t size = sizeof bound;
  TRY(check_call(::getsockname(four.get(), reinterpret_cast<sockaddr*>(&bound), &size), "socket"));
  LoopbackListener listener{ntohs(bound.sin_port)};
  listener.sockets.push_back(std::move(four));
  if (Result<UniqueFd> six = listen_with_family(AF_INET6, listener.port))
    listener.sockets.push_back(std::move(*six));
  else if (six.code() != EAFNOSUPPORT && six.code() != EADDRNOTAVAIL)
    return six.error();
  return listener;
}

}  // namespace

Result<LoopbackListener> listen_on_loopback(uint16_t port) {
  for (int attempt = 1;; ++attempt) {
    Result<LoopbackListener> listener = listen_with_both_families(port);
    if (listener.code() != EADDRINUSE || port != 0 || attempt == kFreePortAttempts) return listener;
  }
}

Result<UniqueFd> connect_to_loopback(int family, uint16_t port) {
  UniqueFd socket = TRY(new_stream_socket(family));
  reset_on_close(socket.get(), true);
  if (call_with_loopback(::connect, socket.get(), family, port) != 0 && errno != EINPROGRESS)
    return os_error("connect");
  return socket;
}

int connect_error(int socket) {
  int error = 0;
  socklen_t size = sizeof error;
  return ::getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &size) == 0 ? error : errno;
}

void reset_on_close(int socket, bool on) {
  const linger setting{.l_onoff = on ? 1 : 0, .l_linger = 0};
  ::setsockopt(socket, SOL_SOCKET, SO_LINGER, &setting, sizeof setting);
}

Result<UniqueFd> bind_abstract_socket(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  UniqueFd socket = TRY(new_stream_socket(AF_UNIX));
  TRY(check_call(::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
                 "bind"));
  return socket;
}

}  // namespace hermitfs
