#pragma once

// Sockets on this machine's loopback. `family` is AF_INET or AF_INET6, and all are non-blocking.

#include <cstdint>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/unique_fd.h"

namespace hermitfs {

struct LoopbackListener {
  uint16_t port = 0;
  std::vector<UniqueFd> sockets;  // 127.0.0.1, and ::1 if the machine has it
};

// Port 0 chooses a free one. EADDRINUSE if either address is taken, since `localhost` would then
// lead to the other program for some clients.
Result<LoopbackListener> listen_on_loopback(uint16_t port);

// The socket becomes writable once connect_error() has the outcome.
Result<UniqueFd> connect_to_loopback(int family, uint16_t port);
int connect_error(int socket);

// While this is on, the peer sees a reset and not an orderly end when the socket closes, even if
// this process is killed.
void reset_on_close(int socket, bool on);

// Holds a name that all of this network namespace can see, and nothing outside it. Nobody can
// connect to it. EADDRINUSE if it is taken.
Result<UniqueFd> bind_abstract_socket(const std::string& name);

}  // namespace hermitfs
