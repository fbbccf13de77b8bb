#include "daemon/control_server.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "base/interrupt.h"
#include "base/text.h"

namespace hermitfs {
namespace {

// How long a stopping server lets its callers take their last messages.
constexpr auto kPartingTime = 2s;

// The socket's folder keeps others out already. This holds even if someone opens that up.
bool is_own_user(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == ::geteuid();
}

}  // namespace

void ControlServer::start(UniqueFd listener) {
  listener_ = std::move(listener);
  set_nonblocking(listener_.get());
  accepting_ = std::thread(&ControlServer::accept_callers, this);
}

void ControlServer::stop() {
  if (!accepting_.joinable()) return;
  stopping_ = true;
  wakeup_.notify();
  accepting_.join();
}

void ControlServer::accept_callers() {
  while (!stopping_) {
    std::array<pollfd, 2> events{{{listener_.get(), POLLIN, 0}, {wakeup_.fd(), POLLIN, 0}}};
    ::poll(events.data(), events.size(), -1);
    wakeup_.clear();
    visits_.remove_if([](const Visit& visit) { return visit.over.load(); });
    admit_waiting_callers();
  }
  admit_waiting_callers();
  listener_ = {};
  see_callers_out();
}

void ControlServer::admit_waiting_callers() {
  for (;;) {
    UniqueFd socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket) {
      // Out of descriptors or memory: the caller stays queued, and poll() would spin on it.
      if (errno != EAGAIN) std::this_thread::sleep_for(50ms);
      return;
    }
    if (!is_own_user(socket.get())) continue;
    Visit& visit = visits_.emplace_back(std::move(socket));
    visit.thread = std::jthread([this, &visit] {
      const InterruptScope scope([&] { return stopping_ || visit.connection.peer_left(); });
      visit.connection.conclude(answer(visit.connection));
      visit.over = true;
      wakeup_.notify();
    });
  }
}

void ControlServer::see_callers_out() {
  const auto deadline = Clock::now() + kPartingTime;
  while (!std::ranges::all_of(visits_, [](const Visit& visit) { return visit.over.load(); }) &&
         Clock::now() < deadline) {
    pollfd ended{wakeup_.fd(), POLLIN, 0};
    ::poll(&ended, 1, 100);
    wakeup_.clear();
  }
  for (const Visit& visit : visits_) ::shutdown(visit.connection.fd(), SHUT_RDWR);
  visits_.clear();
}

Result<std::string> ControlServer::answer(ControlConnection& caller) {
  const ControlMessage request = TRY(caller.receive());
  const auto route = routes_.find(request.name);
  if (route == routes_.end())
    return Error{ENOTSUP, "this mount does not offer '" + printable(request.name) + "'"};
  return route->second(request.payload, caller);
}

}  // namespace hermitfs
