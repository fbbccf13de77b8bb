#pragma once

// Unix stream sockets. A path may be longer than the 108 bytes of sun_path.

#include <string>
#include <vector>

#include "base/result.h"
#include "base/unique_fd.h"

namespace hermitfs {

struct SocketPair {
  static Result<SocketPair> open();
  UniqueFd near;
  UniqueFd far;
};

// Makes the socket's file, with mode 0600; EADDRINUSE if there is one. It is non-blocking.
Result<UniqueFd> listen_at(const std::string& path);
// ENOENT or ECONNREFUSED if nobody listens. `flags` may be SOCK_NONBLOCK.
Result<UniqueFd> connect_to(const std::string& path, int flags = 0);

// A message of one byte, which carries up to three descriptors.
struct ReceivedDescriptors {
  char byte = 0;
  std::vector<UniqueFd> descriptors;
};
Status send_descriptors(int socket, char byte, const std::vector<int>& descriptors = {});
// ECONNRESET once the other end has left.
Result<ReceivedDescriptors> receive_descriptors(int socket);

}  // namespace hermitfs
