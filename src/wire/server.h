#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "base/clock.h"
#include "base/codec.h"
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
  // earlier agent was killed in the middle of it, `look` says how far it got; the default is EIO.
  template <class Request>
  void handle(Handler<Request> handler, Handler<Request> replayed = nullptr,
              std::function<Journal::Trace(const Request&)> look = nullptr) {
    routes_[Request::kMethod] = [=, this](const Frame& frame) -> Status {
      Request request = TRY(decode<Request>(frame.payload));
      typename Request::Reply reply{};
      const auto answer_with = [&](const Handler<Request>& function) -> Status {
        if (function) reply = TRY(function(std::move(request)));
        return {};
      };
      if constexpr (Request::kDelivery == Delivery::kOnce) {
        const auto trace = [&] { return look ? look(request) : Journal::Trace::kUnclear; };
        if (!TRY(journal_->once(
                frame.serial, [&] { return answer_with(handler); }, trace)))
          TRY(answer_with(replayed));
      } else {
        TRY(answer_with(handler));
      }
      send_reply(frame.id, encode(reply));
      return {};
    };
  }

  // The handler calls `respond` once, now or later and from any thread.
  template <class Request>
  void handle_later(std::function<void(Request, Respond<typename Request::Reply>)> handler) {
    static_assert(Request::kDelivery != Delivery::kOnce);
    routes_[Request::kMethod] = [=, this](const Frame& frame) -> Status {
      handler(TRY(decode<Request>(frame.payload)), [this, id = frame.id](auto reply) {
        reply ? send_reply(id, encode(*reply)) : send_failure(id, reply.error());
      });
      return {};
    };
  }

  // It never waits: the host's requests or credit must bound what a service sends.
  template <class Event>
  void emit(const Event& event) {
    send({.kind = Frame::Kind::kEvent, .method = Event::kMethod}, encode(event));
  }

  // Runs `change` unless a newer agent has taken over, which waits meanwhile. Every change to the
  // workspace outside a Delivery::kOnce handler goes through here. Any thread.
  Status fenced(const std::function<Status()>& change) { return journal_->fenced(change); }

  // True while the host is not taking what was sent.
  bool congested() const;

 private:
  void receive();
  void dispatch(const Frame& frame);
  void beat_if_quiet();
  void check_host();
  void send_reply(uint64_t id, std::string payload);
  void send_failure(uint64_t id, const Error& error);
  void send(const FrameHeader& header, std::string payload);
  void flush();

  EventLoop& loop_;
  const int input_;
  const UniqueFd output_;
  std::map<Method, std::function<Status(const Frame&)>> routes_;
  std::unique_ptr<Journal> journal_;
  FrameReader reader_;
  Clock::time_point last_heard_ = Clock::now();
  std::atomic<bool> compress_ = false;
  std::atomic<bool> busy_ = false;  // with a request, on the loop's thread

  mutable std::mutex output_mutex_;  // guards the next three
  FrameWriter writer_;
  bool awaiting_room_ = false;
  Clock::time_point last_spoke_ = Clock::now();
};

}  // namespace hermitfs
