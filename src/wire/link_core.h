#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "base/io.h"
#include "wire/frame.h"
#include "wire/link.h"
#include "wire/window.h"

namespace hermitfs {

// A Link's state. link.cpp holds what callers do with it; link_core.cpp holds the Link's thread,
// which dials, converses and hangs up. No callback runs, and no Permit goes, under `mutex`.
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
    uint64_t ends_at = 0;  // in that connection's output
  };

  explicit Core(LinkOptions link_options);
  void run();

  // These want `mutex` held.
  void enqueue(Request request);
  // Sends, in order, every request that waits.
  void transmit();
  // Notes that the link is wanted. An error if calls are to fail at once.
  Status demand();

  const LinkOptions options;
  EventFd wakeup;
  std::thread thread;

  mutable std::mutex mutex;  // guards all that follows, up to the private part
  std::condition_variable changed;
  LinkStatus status;
  Error failure;  // while kDown
  bool closing = false;
  bool draining = false;     // before a rest: new requests wait for the next connection
  std::optional<Error> cut;  // by reconnect()
  msg::Welcome welcome;
  int64_t clock_offset_ns = 0;
  std::map<uint64_t, Request> requests;  // by id, which is the order of sending
  int holds = 0;
  int waiters = 0;
  Window window;
  std::deque<const void*> window_queue;  // those waiting in reserve(), first come first served
  std::map<Method, std::function<Status(std::string_view)>> handlers;
  std::vector<std::function<void()>> connect_listeners;
  std::vector<std::function<void()>> disconnect_listeners;

 private:
  // These run on the Link's thread, without `mutex`.
  Result<std::unique_ptr<Channel>> dial();
  Status converse(Channel& channel);
  Status greet(const Channel& channel);
  Status accept(msg::Welcome greeting);
  Status exchange(const Channel& channel, Clock::time_point until);
  Status dispatch(const Frame& frame);
  Result<Clock::time_point> keep_time();
  void part(const Channel& channel);
  void hang_up();
  void recover(const Error& error);
  void pause(Clock::time_point until);
  void check_patience();
  void go_down(const Error& error);
  void fail_requests(const Error& error, const std::function<bool(const Request&)>& chosen);
  void notify(const std::vector<std::function<void()>>& listeners);

  // These want `mutex` held.
  void send_own(Method method, std::string payload, Completion done);
  void put_on_wire(uint64_t id, Request& request);
  void flush();
  bool wants_rest(Clock::time_point now);

  // Guarded by `mutex`.
  bool ever_up_ = false;
  int output_ = -1;
  FrameWriter writer_;
  uint64_t last_id_ = 0;
  uint64_t last_transmitted_id_ = 0;
  uint64_t last_serial_ = 0;
  size_t unanswered_ = 0;  // on this connection
  Clock::time_point last_used_;
  Clock::time_point last_spoke_;
  Clock::time_point quiet_since_;  // the last byte, or the first request since none was owed
  Clock::time_point wanted_since_;

  // The Link's thread alone.
  const uint64_t incarnation_;
  FrameReader reader_;
  Clock::time_point opened_at_;
  Clock::time_point deadlines_checked_;
  Clock::duration backoff_{};
};

}  // namespace hermitfs
