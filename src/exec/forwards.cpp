#include "exec/forwards.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>

#include <thread>

#include "base/crypto.h"
#include "base/interrupt.h"

namespace hermitfs {
namespace {

// For the last response of a server that has just exited.
constexpr auto kForwardDrainTime = 10s;
// How soon an interruption is noticed, and a problem is told.
constexpr int kListenerPeriodMs = 100;

Error explain_listen_error(const PortPair& numbers, const Error& error) {
  const std::string advice =
      fmt::format("choose another with LOCAL:{0}, or any free one with 0:{0}", numbers.remote);
  if (error.code == EADDRINUSE)
    return {error.code,
            fmt::format("port {} is in use on this machine; {}", numbers.local, advice)};
  if (error.code == EACCES)
    return {error.code, fmt::format("only root may listen on port {} of this machine; {}",
                                    numbers.local, advice)};
  return error.within(fmt::format("cannot listen on port {} of this machine", numbers.local));
}

}  // namespace

Status Forwards::serve(const ctl::Forward& request, ControlConnection& caller) {
  const InterruptScope scope([&] { return poll_fd(caller.fd(), POLLIN); });
  std::vector<Listener> listeners;
  std::vector<PortPair> chosen;
  for (PortPair numbers : request.ports) {
    // A listener there would take the port from the sandbox's server, and forward to itself.
    if (numbers.local == numbers.remote && TRY(shares_loopback_with_sandbox())) {
      caller.notice(fmt::format(
          "the sandbox shares this machine's network, so port {} needs no forward", numbers.local));
    } else {
      Result<LoopbackListener> listener = listen_on_loopback(numbers.local);
      if (!listener) return explain_listen_error(numbers, listener.error());
      numbers.local = listener->port;
      listeners.push_back({std::move(listener->sockets), std::make_shared<ForwardedPort>(numbers)});
    }
    chosen.push_back(numbers);
  }

  Lock lock(mutex_);
  for (const Listener& listener : listeners) ports_.push_back(listener.port);
  lock.unlock();
  caller.send_reply(encode(chosen));
  accept_until_ended(listeners, caller);

  for (const Listener& listener : listeners)
    tunnel_.reset_after(request.drain ? kForwardDrainTime : 0s, listener.port);
  lock.lock();
  for (const Listener& listener : listeners) std::erase(ports_, listener.port);
  return {};
}

std::vector<std::shared_ptr<ForwardedPort>> Forwards::ports() const {
  const Lock lock(mutex_);
  return ports_;
}

// A sandbox on another machine is not asked, so that a resting link stays closed.
Result<bool> Forwards::shares_loopback_with_sandbox() {
  if (link_.welcome().boot_id != TRY(read_boot_id())) return false;
  const std::string name = "hermitfs-" + random_hex(16);
  const UniqueFd held = TRY(bind_abstract_socket(name));
  return link_.call(msg::IsSocketNameTaken{.name = name});
}

void Forwards::accept_until_ended(const std::vector<Listener>& listeners,
                                  ControlConnection& caller) {
  std::vector<pollfd> events{{caller.fd(), POLLIN, 0}};
  for (const Listener& listener : listeners)
    for (const UniqueFd& socket : listener.sockets) events.push_back({socket.get(), POLLIN, 0});
  for (bool ended = false; !ended;) {
    ::poll(events.data(), events.size(), kListenerPeriodMs);
    ended = InterruptScope::interrupted();
    size_t next = 1;
    for (const Listener& listener : listeners) {
      for (const UniqueFd& socket : listener.sockets)
        if (events[next++].revents != 0 && !ended) accept_one(socket.get(), listener.port);
      // A caller that is suspended must not hold up the listener.
      if (const std::string problem = listener.port->take_new_problem();
          !problem.empty() && poll_fd(caller.fd(), POLLOUT))
        caller.notice(fmt::format("localhost:{}: {}", listener.port->numbers().local, problem));
    }
  }
}

void Forwards::accept_one(int socket, const std::shared_ptr<ForwardedPort>& port) {
  UniqueFd accepted(::accept4(socket, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (accepted) {
    const Status carried = tunnel_.carry(std::move(accepted), port);
    if (!carried && carried.code() != EINTR) port->set_problem(carried.error().message);
  } else if (errno != EAGAIN && errno != ECONNABORTED) {
    // Out of descriptors or memory: the client stays queued, and poll() would spin on it.
    port->set_problem(os_error("cannot accept a connection").message);
    std::this_thread::sleep_for(50ms);
  }
}

}  // namespace hermitfs
