#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <string>
#include <thread>

#include "base/io.h"
#include "daemon/control_socket.h"
#include "wire/control_connection.h"

namespace hermitfs {

// The daemon's end of the control socket. It serves the mounting user alone. Each request runs on a
// thread of its own, which is interrupted (see InterruptScope) if the caller leaves or the server
// stops.
class ControlServer {
 public:
  ~ControlServer() { stop(); }

  // Before start(). `caller` is a ProgressSink; most handlers need no more of it.
  template <class Request>
  void handle(
      std::function<Result<typename Request::Reply>(Request, ControlConnection& caller)> handler) {
    routes_[std::string(Request::kName)] = [handler = std::move(handler)](
                                               std::string_view payload,
                                               ControlConnection& caller) -> Result<std::string> {
      return encode(TRY(handler(TRY(decode<Request>(payload)), caller)));
    };
  }

  // Listens on the socket of the mount with this device number.
  Status start(const std::string& device);
  // Accepts the clients that are already queued, interrupts the handlers and waits for them.
  void stop();

 private:
  using Route = std::function<Result<std::string>(std::string_view, ControlConnection&)>;
  struct Client {
    explicit Client(UniqueFd socket) : connection(std::move(socket)) {}
    ControlConnection connection;
    std::atomic<bool> finished = false;
    std::jthread thread;
  };

  void accept_loop();
  void accept_pending();
  void drain_clients();
  Result<std::string> dispatch(ControlConnection& caller);

  std::map<std::string, Route> routes_;
  ControlSocket socket_file_;
  UniqueFd listener_;
  EventFd wakeup_;  // a client has finished, or the server stops
  std::atomic<bool> stopping_ = false;
  std::list<Client> clients_;  // used by accept_thread_ only
  std::thread accept_thread_;
};

}  // namespace hermitfs
