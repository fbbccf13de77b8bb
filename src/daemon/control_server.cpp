#include "daemon/control_server.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "base/interrupt.h"
#include "base/text.h"

namespace hermitfs {
namespace {

// How long a stopping server waits for its clients to read their last messages.
constexpr auto kDrainTimeout = 2s;

// The socket's folder has mode 0700. This check still holds if someone loosens that.
bool is_own_user(const ControlConnection& connection) {
  const Result<ucred> peer = connection.peer_credentials();
  return peer && peer->uid == ::geteuid();
}

}  // namespace

Status ControlServer::start(const std::string& device) {
  listener_ = TRY(socket_file_.listen(device));
  accept_thread_ = std::thread(&ControlServer::accept_loop, this);
  return {};
}

void ControlServer::stop() {
  socket_file_.remove();
  if (!accept_thread_.joinable()) return;
  stopping_ = true;
  wakeup_.notify();
  accept_thread_.join();
}

void ControlServer::accept_loop() {
  while (!stopping_) {
    std::array<pollfd, 2> events{{{listener_.get(), POLLIN, 0}, {wakeup_.fd(), POLLIN, 0}}};
    ::poll(events.data(), events.size(), -1);
    wakeup_.clear();
    clients_.remove_if([](const Client& client) { return client.finished.load(); });
    accept_pending();
  }
  accept_pending();
  listener_ = {};
  drain_clients();
}

void ControlServer::accept_pending() {
  for (;;) {
    UniqueFd socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket) {
      // Out of descriptors or memory: the caller stays queued, and poll() would spin on it.
      if (errno != EAGAIN) std::this_thread::sleep_for(50ms);
      return;
    }
    Client& client = clients_.emplace_back(std::move(socket));
    if (!is_own_user(client.connection)) {
      clients_.pop_back();
      continue;
    }
    client.thread = std::jthread([this, &client] {
      const InterruptScope scope([&] { return stopping_ || client.connection.peer_left(); });
      client.connection.send_reply(dispatch(client.connection));
      client.finished = true;
      wakeup_.notify();
    });
  }
}

void ControlServer::drain_clients() {
  const auto deadline = Clock::now() + kDrainTimeout;
  while (!std::ranges::all_of(clients_, &Client::finished) && Clock::now() < deadline) {
    poll_fd(wakeup_.fd(), POLLIN, 100);
    wakeup_.clear();
  }
  for (const Client& client : clients_) ::shutdown(client.connection.fd(), SHUT_RDWR);
  clients_.clear();
}

Result<std::string> ControlServer::dispatch(ControlConnection& caller) {
  const ControlMessage request = TRY(caller.receive());
  const auto route = routes_.find(request.name);
  if (route == routes_.end())
    return Error{ENOTSUP, "this mount does not offer '" + printable(request.name) + "'"};
  return route->second(request.payload, caller);
}

}  // namespace hermitfs
