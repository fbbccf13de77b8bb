#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <string>
#include <thread>

#include "base/io.h"
#include "daemon/control.h"

namespace hermitfs {

// The daemon's end of the control socket. It serves the mounting user alone. Each request runs on a
// thread of its own, which is interrupted (see InterruptScope) if the caller leaves or the server
// stops.
class ControlServer {
 public:
  ~ControlServer() { stop(); }

  // Before start(). `caller` is an ProgressSink; most handlers need no more of it.
  template <class Request>
  void handle(
      std::function<Result<typename Request::Reply>(Request, ControlConnection& caller)> handler) {
    routes_[std::string(Request::kName)] = [handler = std::move(handler)](
                                               std::string_view payload,
                                               ControlConnection& caller) -> Result<std::string> {
      return encode(TRY(handler(TRY(decode<Request>(payload)), caller)));
    };
  }

  void start(UniqueFd listener);
  // Serves those who have connected already, interrupts the handlers and waits for them.
  void stop();

 private:
  using Route = std::function<Result<std::string>(std::string_view, ControlConnection&)>;
  struct Visit {
    explicit Visit(UniqueFd socket) : connection(std::move(socket)) {}
    ControlConnection connection;
    std::atomic<bool> over = false;
    std::jthread thread;
  };

  void accept_callers();
  void admit_waiting_callers();
  void see_callers_out();
  Result<std::string> answer(ControlConnection& caller);

  std::map<std::string, Route> routes_;
  UniqueFd listener_;
  EventFd wakeup_;  // a visit is over, or the server stops
  std::atomic<bool> stopping_ = false;
  std::list<Visit> visits_;  // the accepting thread's alone
  std::thread accepting_;
};

}  // namespace hermitfs
