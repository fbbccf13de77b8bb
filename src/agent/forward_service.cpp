#include <poll.h>
#include <sys/socket.h>

#include <map>

#include "agent/services.h"
#include "wire/loopback.h"
#include "wire/socket_mux.h"

namespace hermitfs {
namespace {

class ForwardService final : public Service, private SocketMux::Owner {
 public:
  explicit ForwardService(Agent& agent) : agent_(agent), mux_(agent.loop(), *this) {
    agent.server().handle<msg::ConnectPort>([this](const msg::ConnectPort& request) {
      mux_.add(request.id);
      connect({request.id, request.port});
      return Done{};
    });
    agent.server().handle<msg::HostSegment>([this](msg::HostSegment request) {
      window_ = request.window;
      return mux_.receive(std::move(request.segment));
    });
    agent.server().handle<msg::IsSocketNameTaken>([](const msg::IsSocketNameTaken& request) {
      return bind_abstract_socket(request.name).code() == EADDRINUSE;
    });
  }

 private:
  // A server may listen on only one of 127.0.0.1 and ::1, so they are tried in this order.
  struct Attempt {
    uint64_t id = 0;
    uint16_t port = 0;
    int ipv4_error = 0;  // once that has failed
  };

  void connect(const Attempt& attempt) {
    Result<UniqueFd> socket =
        connect_to_loopback(attempt.ipv4_error == 0 ? AF_INET : AF_INET6, attempt.port);
    if (!socket) return fail(attempt, socket.code());
    const int fd = socket->get();
    connecting_[attempt.id] = std::move(*socket);
    agent_.loop().watch(fd, POLLOUT, [this, attempt] { check(attempt); });
    // As a rule the outcome is known already, and the first data need not be paused for it.
    check(attempt);
  }

  void check(const Attempt& attempt) {
    if (!poll_fd(connecting_.at(attempt.id).get(), POLLOUT)) return;
    UniqueFd socket = take_connecting(attempt.id);
    if (const int error = connect_error(socket.get()); error != 0) return fail(attempt, error);
    agent_.server().emit(msg::PortConnected{attempt.id});
    mux_.attach(attempt.id, std::move(socket));
  }

  // IPv4's error is the one to report, since the sandbox may have no IPv6 at all.
  void fail(const Attempt& attempt, int error) {
    if (attempt.ipv4_error == 0) return connect({attempt.id, attempt.port, error});
    agent_.server().emit(msg::PortConnected{attempt.id, attempt.ipv4_error});
    mux_.reset(attempt.id);
  }

  UniqueFd take_connecting(uint64_t id) {
    auto entry = connecting_.extract(id);
    if (!entry) return {};
    agent_.loop().unwatch(entry.mapped().get());
    return std::move(entry.mapped());
  }

  void send(Segment segment) override {
    agent_.server().emit(msg::AgentSegment{std::move(segment)});
  }
  size_t window() override { return window_; }
  void closed(uint64_t id) override { take_connecting(id); }

  Agent& agent_;
  size_t window_ = 0;
  std::map<uint64_t, UniqueFd> connecting_;
  SocketMux mux_;
};

}  // namespace

std::unique_ptr<Service> make_forward_service(Agent& agent) {
  return std::make_unique<ForwardService>(agent);
}

}  // namespace hermitfs
