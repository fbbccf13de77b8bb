#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "base/clock.h"
#include "base/codec.h"
#include "base/mutex.h"
#include "wire/event_loop.h"
#include "wire/frame.h"
#include "wire/journal.h"
#include "wire/protocol.h"

namespace hermitfs {

// The agent's end of one connection. Handlers start on the loop's thread, in the order that the
// host sent the requests; whatever is slow moves to a Worker. Replies and events reach the host in
// the order that they were given, from whichever thread.
class Server {
 public:
  template <class Reply>
  using Respond = std::function<void(Result<Reply>)>;

  Server(EventLoop& loop, int input, int output);

  // Prints the marker and serves until the host leaves or falls silent, or a newer agent takes
  // over.
  void run();
  // From the handler of Hello: fences the earlier agents. No other request is served before it.
  Status begin(const msg::Hello& hello, const std::string& state_folder);

  template <class Request>
  using Handler = std::function<Result<typename Request::Reply>(Request)>;

  // A Delivery::kOnce request is journalled and fenced here. If an earlier agent already applied
  // it, `replayed` makes the reply in place of `handler`; the default is an empty one. If an
  // earlier agent was killed in the middle of it, `probe` says how far it got; the default is EIO.
  template <class Request>
  void handle(Handler<Request> handler, Handler<Request> replayed = nullptr,
              std::function<Journal::Trace(const Request&)> probe = nullptr) {
    routes_[Request::kMethod] = [=, this](const Frame& frame) -> Status {
      if (!Request::kIsBatched) send_batch();
      Request request = TRY(decode<Request>(frame.payload));
      typename Request::Reply reply{};
      const auto answer_with = [&](const Handler<Request>& function) -> Status {
        if (function) reply = TRY(function(std::move(request)));
        return {};
      };
      if constexpr (Request::kDelivery == Delivery::kOnce) {
        const auto trace = [&] { return probe ? probe(request) : Journal::Trace::kUnclear; };
        if (!TRY(journal_->once(
                frame.serial, [&] { return answer_with(handler); }, trace)))
          TRY(answer_with(replayed));
      } else {
        TRY(answer_with(handler));
      }
      send_reply(frame.id, encode(reply), Request::kIsBatched);
      return {};
    };
  }

  // The handler calls `respond` once, now or later and from any thread.
  template <class Request>
  void handle_later(std::function<void(Request, Respond<typename Request::Reply>)> handler) {
    static_assert(Request::kDelivery != Delivery::kOnce);
    routes_[Request::kMethod] = [=, this](const Frame& frame) -> Status {
      send_batch();
      handler(TRY(decode<Request>(frame.payload)), [this, id = frame.id](auto reply) {
        reply ? send_reply(id, encode(*reply)) : send_failure(id, reply.error());
      });
      return {};
    };
  }

  // It never waits: the host's requests or credit must bound what a service sends.
  template <class Event>
  void emit(const Event& event) {
    emit_encoded(Event::kMethod, encode(event));
  }
  // For a handler's many small events, which leave a few kilobytes at a time or with its reply.
  template <class Event>
  void emit_batched(const Event& event) {
    send({.kind = Frame::Kind::kEvent, .method = Event::kMethod}, encode(event), true);
  }
  void emit_encoded(Method method, std::string payload) {
    send({.kind = Frame::Kind::kEvent, .method = method}, std::move(payload));
  }

  // Runs `change` unless a newer agent has taken over, and delays a takeover meanwhile. Every
  // change to the workspace outside a Delivery::kOnce handler goes through here. Any thread.
  Status fenced(const std::function<Status()>& change) { return journal_->fenced(change); }

  // From the loop's thread, after begin().
  Journal& journal() { return *journal_; }
  Clock::duration host_silence() const { return Clock::now() - last_received_; }

  // True while over 1 MiB of output waits for the host to read it.
  bool congested() const;

 private:
  void receive();
  void dispatch(const Frame& frame);
  void send_heartbeat_if_due();
  void check_host();
  void send_reply(uint64_t id, std::string payload, bool may_wait = false);
  void send_failure(uint64_t id, const Error& error);
  void send(const FrameHeader& header, std::string payload, bool may_wait = false);
  // Sends what has waited for more to come.
  void send_batch();
  void start_flush() REQUIRES(output_mutex_);
  void flush();

  EventLoop& loop_;
  const int input_;
  const UniqueFd output_;
  std::map<Method, std::function<Status(const Frame&)>> routes_;
  std::unique_ptr<Journal> journal_;
  FrameReader reader_;
  Clock::time_point last_received_ = Clock::now();
  std::atomic<bool> compress_ = false;
  std::atomic<bool> busy_ = false;  // the loop's thread is in a handler

  mutable Mutex output_mutex_;
  FrameWriter writer_ GUARDED_BY(output_mutex_);
  bool awaiting_room_ GUARDED_BY(output_mutex_) = false;
  Clock::time_point last_sent_ GUARDED_BY(output_mutex_) = Clock::now();
};

}  // namespace hermitfs
