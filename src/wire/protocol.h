#pragma once

// What all messages have in common, and those about the connection itself.
//
// A request is a record that derives from msg::Request. An event, which the agent sends unasked, is
// a record with `kMethod`. Each service numbers its methods from its base below.

#include <cstdint>
#include <optional>
#include <string>

#include "base/fields.h"
#include "base/result.h"
#include "tree/attr.h"

namespace hermitfs {

// The most that one encoded message may hold, before compression.
inline constexpr size_t kMaxMessageSize = 2 << 20;
// The size to cut bulk data to, so that small requests can pass between the pieces.
inline constexpr size_t kPieceSize = 128 << 10;

// Requests that may await their replies at one time. The agent's journal has a slot for each.
inline constexpr size_t kMaxUnanswered = 16384;

using Method = uint16_t;
inline constexpr Method kSessionMethods = 0x000;
inline constexpr Method kFileMethods = 0x100;
inline constexpr Method kCommandMethods = 0x200;
inline constexpr Method kSyncMethods = 0x300;
inline constexpr Method kSeedMethods = 0x400;
inline constexpr Method kRescueMethods = 0x500;

// What becomes of a request whose connection ends before its reply.
enum class Delivery {
  kRepeatable,  // harmless to repeat: sent again on the next connection
  kOnce,        // sent again, and the agent's journal keeps it from being applied twice
  kUnrepeated,  // fails with ECONNRESET
};

struct RootInfo {
  std::string path;  // after realpath
  Attr attr;         // attr.id tells one sandbox from its replacement
  Space space;
  HERMITFS_FIELDS(path, attr, space)
};

namespace msg {

template <Method kNumber, Delivery kHow, class Answer = Done>
struct Request {
  static constexpr Method kMethod = kNumber;
  static constexpr Delivery kDelivery = kHow;
  // If a request sets this, nobody waits for it as a rule. A run of such requests crosses in
  // batches, and so do their replies, since each write wakes every process along the link.
  static constexpr bool kIsBatched = false;
  using Reply = Answer;
};

// A request that works on state of one connection, and so is never repeated on another.
template <Method kNumber, class Answer = Done>
using ConnectionRequest = Request<kNumber, Delivery::kUnrepeated, Answer>;

struct Welcome {
  std::optional<RootInfo> root;  // absent while there is no such folder
  std::string home;
  int64_t clock_ns = 0;
  std::string boot_id;  // empty where the kernel does not tell
  HERMITFS_FIELDS(root, home, clock_ns, boot_id)

  bool root_is_home() const { return root && root->path == home; }
};

// The first request on a connection. It fences the earlier agents of the same mount.
struct Hello : ConnectionRequest<kSessionMethods + 1, Welcome> {
  std::string mount_key;
  uint64_t incarnation = 0;  // new with each Link
  uint64_t connection = 0;   // counts up within an incarnation
  std::string root;          // if relative, to the sandbox's home
  bool compress = false;
  uint64_t last_serial = 0;  // the highest that an earlier agent may have seen
  HERMITFS_FIELDS(mount_key, incarnation, connection, root, compress, last_serial)
};

// Pins the root anew, after it was made or replaced.
struct Pin : Request<kSessionMethods + 2, Delivery::kRepeatable, RootInfo> {
  bool create = false;  // with its parents, if it is missing
  HERMITFS_FIELDS(create)
};

struct Ping : ConnectionRequest<kSessionMethods + 3> {};

// Answered once every earlier request has taken effect and every change so far has been reported.
struct Barrier : Request<kSessionMethods + 4, Delivery::kRepeatable> {};

// Ends the agent, which cannot count on an end of input getting through.
struct Goodbye : ConnectionRequest<kSessionMethods + 5> {};

// Shows that the agent is alive while it receives or works for long without a reply to send.
struct Heartbeat {
  static constexpr Method kMethod = kSessionMethods + 6;
};

// The payload of a failed reply.
struct Failure {
  int code = 0;
  std::string message;
  HERMITFS_FIELDS(code, message)
};

}  // namespace msg
}  // namespace hermitfs
