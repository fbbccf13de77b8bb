#pragma once

// Forwarded ports. Only the host opens a TCP connection, and only to the sandbox's loopback. Each
// lives and dies with one connection of the link, so nothing here is ever sent twice.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "wire/protocol.h"

namespace hermitfs {

inline constexpr Method kForwardMethods = 0x700;

// What the SocketMux on one end tells the other.
struct Segment {
  enum class Kind : uint8_t {
    kData,
    kEnd,     // of this direction alone
    kReset,   // of both, without delivering what still waits
    kPause,   // the socket here is full: send no more data for it
    kResume,  // it has taken all that waited
    kCredit,  // for all connections together
  };
  Kind kind = Kind::kData;
  uint64_t id = 0;  // of the TCP connection; the host's choice
  std::string data;
  uint64_t credit = 0;
  HERMITFS_FIELDS(kind, id, data, credit)
};

struct PortPair {
  uint16_t local = 0;  // on the host; 0 asks for a free one
  uint16_t remote = 0;
  HERMITFS_FIELDS(local, remote)
};

namespace msg {

// Answered on receipt, and PortConnected follows. The connection's first segments need not wait for
// either.
struct ConnectPort : ConnectionRequest<kForwardMethods + 1> {
  uint64_t id = 0;
  uint16_t port = 0;
  HERMITFS_FIELDS(id, port)
};

struct PortConnected {
  static constexpr Method kMethod = kForwardMethods + 2;
  uint64_t id = 0;
  int error = 0;  // an errno, after which the connection is reset
  HERMITFS_FIELDS(id, error)
};

struct HostSegment : ConnectionRequest<kForwardMethods + 3> {
  Segment segment;
  uint64_t window = 0;  // the link's, which only the host measures
  HERMITFS_FIELDS(segment, window)
};

struct AgentSegment {
  static constexpr Method kMethod = kForwardMethods + 4;
  Segment segment;
  HERMITFS_FIELDS(segment)
};

// Whether bind_abstract_socket() finds this name taken. If the host holds it, that shows that the
// two ends share one loopback.
struct IsSocketNameTaken : Request<kForwardMethods + 5, Delivery::kRepeatable, bool> {
  std::string name;
  HERMITFS_FIELDS(name)
};

}  // namespace msg

namespace ctl {

// Answered twice: with the PortPairs once the daemon listens, and with Done once it has stopped.
// It stops when the caller ends its half of the connection, or the mount ends.
struct Forward {
  static constexpr std::string_view kName = "forward";
  using Reply = Done;
  std::vector<PortPair> ports;
  // Gives open connections a moment to finish afterwards, where they would be reset at once.
  bool drain = false;
  HERMITFS_FIELDS(ports, drain)
};

}  // namespace ctl
}  // namespace hermitfs
