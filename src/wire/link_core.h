#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <thread>
#include <vector>

#include "base/io.h"
#include "base/mutex.h"
#include "wire/frame.h"
#include "wire/link.h"
#include "wire/window.h"

namespace hermitfs {

// A Link's state. link.cpp has the callers' side. link_core.cpp has the Link's thread, which dials
// and runs one connection after another. `mutex` is never held while a callback runs or a Permit is
// released.
class Link::Core {
 public:
  using State = LinkStatus::State;

  struct Request {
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

  explicit Core(LinkOptions link_options);
  void run();

  void enqueue(Request request) REQUIRES(mutex);
  // Sends, in order, every request that waits.
  void transmit() REQUIRES(mutex);
  // Wakes a resting link. An error if the link is down or closed, so that calls fail at once.
  Status request_connection() REQUIRES(mutex);
  // Likewise, and an error if no more requests may wait.
  Status admit() REQUIRES(mutex);
  Permit take_share(size_t bytes) REQUIRES(mutex);

  const LinkOptions options;
  EventFd wakeup;
  std::thread thread;

  mutable Mutex mutex;
  std::condition_variable changed;
  LinkStatus status GUARDED_BY(mutex);
  Error failure GUARDED_BY(mutex);  // while kDown
  bool closing GUARDED_BY(mutex) = false;
  bool draining GUARDED_BY(mutex) = false;  // new requests wait for the next connection
  std::optional<Error> forced_disconnect GUARDED_BY(mutex);  // by reconnect()
  msg::Welcome welcome GUARDED_BY(mutex);
  int64_t clock_offset_ns GUARDED_BY(mutex) = 0;
  std::map<uint64_t, Request> requests GUARDED_BY(mutex);  // by id, so in the order of sending
  int holds GUARDED_BY(mutex) = 0;
  int waiters GUARDED_BY(mutex) = 0;
  Window window GUARDED_BY(mutex);
  std::deque<const void*> window_queue GUARDED_BY(mutex);  // callers of reserve(), in order
  std::map<Method, std::function<Status(std::string_view)>> handlers GUARDED_BY(mutex);
  std::vector<std::function<void()>> connect_listeners GUARDED_BY(mutex);
  std::vector<std::function<void()>> disconnect_listeners GUARDED_BY(mutex);

 private:
  // These run on the Link's thread, without `mutex`.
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
  void fail_requests(const Error& error, const std::function<bool(const Request&)>& chosen);

  void send_internal(Method method, std::string payload, Completion done) REQUIRES(mutex);
  void put_on_wire(uint64_t id, Request& request) REQUIRES(mutex);
  void flush() REQUIRES(mutex);
  bool should_rest(Clock::time_point now) REQUIRES(mutex);

  bool ever_up_ GUARDED_BY(mutex) = false;
  int output_ GUARDED_BY(mutex) = -1;
  FrameWriter writer_ GUARDED_BY(mutex);
  uint64_t last_id_ GUARDED_BY(mutex) = 0;
  uint64_t last_transmitted_id_ GUARDED_BY(mutex) = 0;
  uint64_t last_serial_ GUARDED_BY(mutex) = 0;
  size_t unanswered_ GUARDED_BY(mutex) = 0;  // on this connection
  Clock::time_point last_used_ GUARDED_BY(mutex);
  Clock::time_point last_sent_ GUARDED_BY(mutex);
  Clock::time_point quiet_since_ GUARDED_BY(mutex);  // since when a reply is due and nothing came
  Clock::time_point wanted_since_ GUARDED_BY(mutex);

  // Used by the Link's thread only.
  const uint64_t incarnation_;
  FrameReader reader_;
  Clock::time_point opened_at_;
  Clock::time_point deadlines_checked_;
  Clock::duration backoff_{};
};

}  // namespace hermitfs
