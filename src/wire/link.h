#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/codec.h"
#include "base/future.h"
#include "base/io.h"
#include "wire/channel.h"
#include "wire/frame.h"
#include "wire/window.h"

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
  // How long any caller has been waiting, which the count does not show where waits overlap.
  Clock::duration waited{};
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
  // The request keeps its place in the order while the link is down, and does not fail. If the link
  // is closed first, `done` never runs.
  bool lasting = false;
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
    return submit(Request::kMethod, Request::kDelivery, Request::kIsBatched, encode(request),
                  std::move(options),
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
  // Held while waiting for a reply; it feeds LinkStatus::round_trips and `waited`.
  Permit count_wait();
  LinkStatus status() const;

 private:
  using Completion = std::function<Status(Result<std::string_view>)>;
  using State = LinkStatus::State;

  // A request that awaits its reply.
  struct Pending {
    Method method = 0;
    Delivery delivery = Delivery::kUnrepeated;
    FrameBody body;
    SendOptions options;
    Completion done;
    uint64_t serial = 0;
    uint64_t sent_on = 0;  // a connection's number; 0 while it waits to be sent
    Clock::time_point sent_at;
    uint64_t ends_at = 0;  // the offset of its end in that connection's output
  };

  Status submit(Method method, Delivery delivery, bool is_batched, std::string payload,
                SendOptions options, Completion done);
  void subscribe(Method method, std::function<Status(std::string_view)> handler);

  // Sends, in order, every request that waits. With `may_gather`, it may hold them for a batch.
  void transmit(bool may_gather = false) REQUIRES(mutex_);
  // Wakes a resting link. An error if the link is down or closed, so that calls fail at once.
  Status request_connection() REQUIRES(mutex_);
  // Likewise, and an error if no more requests may wait.
  Status check_admission() REQUIRES(mutex_);
  Permit take_share(size_t bytes) REQUIRES(mutex_);
  void send_internal(Method method, std::string payload, Completion done) REQUIRES(mutex_);
  void put_on_wire(uint64_t id, Pending& request) REQUIRES(mutex_);
  void flush() REQUIRES(mutex_);
  void flush_or_gather() REQUIRES(mutex_);
  bool should_rest(Clock::time_point now) REQUIRES(mutex_);

  // These run on the Link's thread, without `mutex_`.
  void run();
  Result<std::unique_ptr<Channel>> dial();
  Status run_connection(Channel& channel);
  Status handshake(const Channel& channel);
  Status on_welcome(msg::Welcome new_welcome);
  Status poll_once(const Channel& channel, Clock::time_point until);
  Status dispatch(const Frame& frame);
  Result<Clock::time_point> run_timers();
  void say_goodbye(const Channel& channel);
  void end_connection();
  void back_off(const Error& error);
  void sleep_until(Clock::time_point until);
  void check_connect_timeout();
  void go_down(const Error& error);
  void fail_requests(const Error& error, const std::function<bool(const Pending&)>& chosen);

  const LinkOptions options_;
  EventFd wakeup_;
  std::thread thread_;

  mutable Mutex mutex_;  // never held while a callback runs or a Permit is released
  std::condition_variable changed_;
  LinkStatus status_ GUARDED_BY(mutex_);
  Error failure_ GUARDED_BY(mutex_);  // while kDown
  bool closing_ GUARDED_BY(mutex_) = false;
  bool draining_ GUARDED_BY(mutex_) = false;  // new requests wait for the next connection
  std::optional<Error> forced_disconnect_ GUARDED_BY(mutex_);  // by reconnect()
  msg::Welcome welcome_ GUARDED_BY(mutex_);
  int64_t clock_offset_ns_ GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, Pending> requests_ GUARDED_BY(mutex_);  // by id, so in the order of sending
  int holds_ GUARDED_BY(mutex_) = 0;
  int waiters_ GUARDED_BY(mutex_) = 0;
  Clock::time_point waiting_since_ GUARDED_BY(mutex_);
  Window window_ GUARDED_BY(mutex_);
  std::deque<const void*> window_queue_ GUARDED_BY(mutex_);  // callers of reserve(), in order
  std::map<Method, std::function<Status(std::string_view)>> handlers_ GUARDED_BY(mutex_);
  std::vector<std::function<void()>> connect_listeners_ GUARDED_BY(mutex_);
  std::vector<std::function<void()>> disconnect_listeners_ GUARDED_BY(mutex_);
  bool ever_up_ GUARDED_BY(mutex_) = false;
  int output_ GUARDED_BY(mutex_) = -1;
  FrameWriter writer_ GUARDED_BY(mutex_);
  Clock::time_point last_flushed_ GUARDED_BY(mutex_);
  DueTime batch_due_ GUARDED_BY(mutex_);  // while the writer gathers a batch
  uint64_t last_id_ GUARDED_BY(mutex_) = 0;
  uint64_t last_transmitted_id_ GUARDED_BY(mutex_) = 0;
  uint64_t last_serial_ GUARDED_BY(mutex_) = 0;
  size_t unanswered_ GUARDED_BY(mutex_) = 0;  // on this connection
  Clock::time_point last_used_ GUARDED_BY(mutex_);
  Clock::time_point last_sent_ GUARDED_BY(mutex_);
  Clock::time_point quiet_since_ GUARDED_BY(mutex_);  // since when a reply is due and nothing came
  Clock::time_point wanted_since_ GUARDED_BY(mutex_);

  // Used by the Link's thread only.
  const uint64_t incarnation_;
  FrameReader reader_;
  Clock::time_point opened_at_;
  Clock::time_point deadlines_checked_;
  Clock::duration backoff_{};
};

}  // namespace hermitfs
