#pragma once

#include <functional>
#include <memory>
#include <string>

#include "base/clock.h"
#include "base/codec.h"
#include "base/future.h"
#include "wire/channel.h"
#include "wire/protocol.h"

namespace hermitfs {

struct LinkOptions {
  Dialer dial;
  // Letters and digits. A new agent fences the earlier ones that had the same key.
  std::string mount_key;
  std::string root;
  bool compress = true;
  // Whether to go on once the root is another folder than before. If not, calls give ESTALE.
  bool accept_new_root = false;

  // A connection counts as dead if a reply is due and no byte arrives for this long.
  Clock::duration silence_timeout = 15s;
  // How long calls wait for a connection before they fail.
  Clock::duration connect_timeout = 15s;
  // For a channel that costs money while it is open. Unless it is held, it is closed ("rests")
  // after `linger` without a request, and for `rest_gap` once it has been open for `max_open`. Zero
  // turns either limit off.
  Clock::duration linger{};
  Clock::duration max_open{};
  Clock::duration rest_gap = 250ms;
};

struct LinkStatus {
  enum class State {
    kUp,
    kConnecting,  // calls wait
    kResting,     // closed on purpose; the next call reopens it
    kDown,        // calls fail at once, while it is tried again in the background
  };
  State state = State::kConnecting;
  std::string problem;  // why the last connection or attempt failed, in printable text
  uint64_t connections = 0;
  uint64_t requests = 0;
  // Times that a caller had to wait for a reply while none was awaited already.
  uint64_t round_trips = 0;
  uint64_t bytes_sent = 0;
  uint64_t bytes_received = 0;
  Clock::duration round_trip_time{};
};

// A share of something limited, such as the window. It is released with its last copy, which must
// not outlive the Link.
using Permit = std::shared_ptr<void>;

struct SendOptions {
  // From Link::reserve(), for bulk data in either direction; given back with the reply.
  Permit credit;
  // If set, the request fails with ECONNRESET unless that connection is still the current one.
  uint64_t connection = 0;
  // The connection is dropped if the reply takes longer, even though the agent answers pings.
  Clock::duration deadline = 120s;
  // In place of `credit`, for an upload: send() waits until it fits the window, once compressed.
  bool bulk = false;
};

// The host's end: pipelined requests over one connection after another. Requests reach the agent in
// the order of their send() calls. Replies, events and listeners run in the order of arrival on the
// Link's own thread; they may send, but must never wait. Error messages from the agent are
// printable. The process must ignore SIGPIPE.
class Link {
 public:
  explicit Link(LinkOptions options);
  ~Link();

  // Makes the first connection. Its failure is final. `meanwhile` runs on this thread during the
  // dial, and is interrupted once that has ended.
  Status open(const std::function<void()>& meanwhile = {});
  // Fails what is pending and ends the agent. Nothing is called back after it returns.
  void close();

  // The error that send() would give now for any request. Like send(), it wakes a resting link.
  Status admit();

  // `done` runs exactly once, unless this returns an error.
  template <class Request>
  Status send(const Request& request, std::function<void(Result<typename Request::Reply>)> done,
              SendOptions options = {}) {
    return submit(Request::kMethod, Request::kDelivery, encode(request), std::move(options),
                  [done = std::move(done)](Result<std::string_view> payload) -> Status {
                    if (!payload) return done(payload.error()), Status();
                    auto reply = decode<typename Request::Reply>(*payload);
                    if (!reply) return done(reply.error()), reply.error();
                    return done(std::move(reply)), Status();
                  });
  }

  template <class Request>
  Future<typename Request::Reply> start(const Request& request, SendOptions options = {}) {
    Future<typename Request::Reply> future;
    const auto deliver = [future](auto reply) { future.set(std::move(reply)); };
    if (Status sent = send(request, deliver, std::move(options)); !sent) future.set(sent.error());
    return future;
  }

  template <class Request>
  Result<typename Request::Reply> call(const Request& request, SendOptions options = {}) {
    const Permit waiting = count_wait();
    return start(request, std::move(options)).take();
  }

  // An event without a handler, or one whose handler fails, is a protocol violation.
  template <class Event>
  void on(std::function<Status(Event)> handler) {
    subscribe(Event::kMethod, [handler = std::move(handler)](std::string_view payload) -> Status {
      return handler(TRY(decode<Event>(payload)));
    });
  }
  // After each Welcome, before any other reply.
  void on_connected(std::function<void()> listener);
  // After a connection has ended, for whatever reason.
  void on_disconnected(std::function<void()> listener);

  // Drops the connection as if it had been cut, for a new agent, and gives `why` in status().
  void reconnect(std::string why);

  // Waits for a connection and returns its number, for SendOptions::connection.
  Result<uint64_t> connect();
  // The current connection's number, or 0.
  uint64_t connection() const;
  // From the latest connection, with the root of the latest pin().
  msg::Welcome welcome() const;
  // Pins the root after it was made or replaced; later connections expect this one.
  Result<RootInfo> pin(bool create);
  // An estimate of the sandbox's wall clock.
  int64_t remote_clock_ns() const;

  // Waits until `bytes` more of bulk data fit the window, which is sized to the link.
  Result<Permit> reserve(size_t bytes);
  // Null if they do not fit now.
  Permit try_reserve(size_t bytes);
  size_t window() const;

  // Keeps the channel from closing on purpose.
  Permit hold();
  // Held while waiting for a reply; it feeds LinkStatus::round_trips.
  Permit count_wait();
  LinkStatus status() const;

 private:
  using Completion = std::function<Status(Result<std::string_view>)>;
  class Core;

  Status submit(Method method, Delivery delivery, std::string payload, SendOptions options,
                Completion done);
  void subscribe(Method method, std::function<Status(std::string_view)> handler);

  std::unique_ptr<Core> core_;
};

}  // namespace hermitfs
