#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>

#include "base/unique_fd.h"
#include "wire/event_loop.h"
#include "wire/forward_messages.h"

namespace hermitfs {

// Carries TCP connections as Segments, to a SocketMux on the link's other end. The host and the
// agent each have one, and use it from their loop's thread alone.
//
// Two mechanisms pace the data:
// - Credit is shared by all connections, and is renewed when data arrives, whether or not anybody
//   reads it. It keeps no more than the link's window in transit, so that file calls can pass.
// - A connection whose socket is full is paused. It can still receive what was in transit, and
//   nothing more. So a reader that stalls holds up nobody else, and an idle one reserves nothing.
class SocketMux {
 public:
  // Data costs this much credit on top of its size, which bounds the number of segments too.
  static constexpr size_t kSegmentCost = 512;
  // The credit at the start, and the least that is kept up. So each stalled connection can add this
  // much to a full buffer.
  static constexpr size_t kMinCredit = 64 << 10;
  // The data for stalled readers, beyond which only kMinCredit is given.
  static constexpr size_t kBufferSize = 32 << 20;

  // None of these may call back into the SocketMux.
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void send(Segment segment) = 0;
    // How much data the other end should have in transit.
    virtual size_t window() = 0;
    // The connection has ended, in whatever way.
    virtual void closed(uint64_t id) = 0;
  };

  SocketMux(EventLoop& loop, Owner& owner) : loop_(loop), owner_(owner) {}
  SocketMux(const SocketMux&) = delete;
  SocketMux& operator=(const SocketMux&) = delete;
  // Resets what is open, and does not tell the owner.
  ~SocketMux();

  // From now on the connection's segments are accepted. They wait for attach().
  void add(uint64_t id) { connections_.try_emplace(id); }
  // `socket` is connected and non-blocking, and has reset_on_close().
  void attach(uint64_t id, UniqueFd socket);
  // On both ends.
  void reset(uint64_t id);

  // EPROTO if the other end broke the rules above. Segments of unknown connections are dropped,
  // since they may have crossed a reset.
  Status receive(Segment segment);
  // Tops up the other end's credit. receive() does so too.
  void renew_credit();

 private:
  struct Connection {
    UniqueFd socket;

    // From the socket to the other end.
    bool paused = false;
    bool awaits_turn = false;
    bool read_ended = false;

    // From the other end to the socket.
    std::deque<std::string> unwritten;
    size_t written = 0;  // of the first of those
    // While we have it paused: `granted_` at that moment. Later credit arrives after the pause.
    std::optional<uint64_t> pause_limit;
    bool peer_ended = false;
    bool write_ended = false;
    bool write_failed = false;

    bool wants_to_read() const { return !paused && !awaits_turn && !read_ended; }
  };

  Status apply(Segment segment, Connection& connection);
  void on_ready(uint64_t id);
  // Reads once from each socket in `turns_`, as far as the credit goes.
  void take_turns();
  void read_from(uint64_t id, Connection& connection);
  void write_to(Connection& connection);
  void drop_unwritten(Connection& connection);
  // Does all that the connection's state calls for, which may be to remove it.
  void advance(uint64_t id);
  void remove(uint64_t id);

  EventLoop& loop_;
  Owner& owner_;
  std::map<uint64_t, Connection> connections_;

  size_t credit_ = kMinCredit;
  std::deque<uint64_t> turns_;  // readable sockets, in order, so that a download starves nobody
  std::string read_buffer_;

  // In units of credit, and the first two since the start.
  uint64_t granted_ = kMinCredit;
  uint64_t received_ = 0;
  size_t buffered_ = 0;
};

}  // namespace hermitfs
