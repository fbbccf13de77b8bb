#include "exec/tunnel.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "wire/loopback.h"

namespace hermitfs {
namespace {

// For the inbox and for the outbox. Credit keeps each far below this, unless the agent lies.
constexpr size_t kMaxTunnelBacklog = 4 * Window::kMaxSize;

constexpr const char* kForwardCutOff =
    "the connection to the sandbox was lost, which reset the forwarded ones";

std::string explain_connect_error(uint16_t port, int error) {
  if (error == ECONNREFUSED)
    return fmt::format("nothing listens on port {} in the sandbox, at 127.0.0.1 or ::1", port);
  return os_error(fmt::format("cannot connect to port {} in the sandbox", port), error).message;
}

}  // namespace

void ForwardedPort::set_problem(const std::string& problem) {
  const Lock lock(mutex_);
  if (std::exchange(problem_, problem) != problem && !problem.empty()) new_problem_ = problem;
}

std::string ForwardedPort::problem() const {
  const Lock lock(mutex_);
  return problem_;
}

std::string ForwardedPort::take_new_problem() {
  const Lock lock(mutex_);
  return std::exchange(new_problem_, {});
}

// An accepted connection, which counts as open for as long as this exists.
struct Tunnel::Client {
  Client(Tunnel& owner, std::shared_ptr<ForwardedPort> to, UniqueFd accepted)
      : tunnel(owner), port(std::move(to)), socket(std::move(accepted)), hold(owner.link_.hold()) {
    ++tunnel.open_clients_;
    ++port->connections_;
  }
  ~Client() {
    --port->connections_;
    --tunnel.open_clients_;
  }

  Tunnel& tunnel;
  const std::shared_ptr<ForwardedPort> port;
  UniqueFd socket;  // until the SocketMux takes it
  const Permit hold;
};

Tunnel::Tunnel(Link& link) : link_(link) {
  link.on<msg::AgentSegment>([this](msg::AgentSegment event) {
    const size_t size = event.segment.data.size();
    return deliver(size, [this, segment = std::move(event.segment)]() mutable {
      return mux_->receive(std::move(segment));
    });
  });
  link.on<msg::PortConnected>([this](const msg::PortConnected& event) {
    return deliver(0, [this, event] { return on_connected(event), Status(); });
  });
  link.on_disconnected([this] {
    if (open_clients_ > 0) loop_.post([this] { drop_stale_connections(); });
  });
}

Tunnel::~Tunnel() {
  loop_.stop();
  if (thread_.joinable()) thread_.join();
}

Status Tunnel::carry(UniqueFd socket, const std::shared_ptr<ForwardedPort>& port) {
  reset_on_close(socket.get(), true);
  const auto client = std::make_shared<Client>(*this, port, std::move(socket));
  if (open_clients_ > kMaxConnections)
    return Error{EMFILE, fmt::format("a mount forwards at most {} connections at once, and resets "
                                     "further ones",
                                     kMaxConnections)};
  const uint64_t connection = TRY(link_.connect());
  std::call_once(thread_started_, [this] { thread_ = std::thread([this] { loop_.run(); }); });
  loop_.post([this, client, connection] { open(client, connection); });
  return {};
}

void Tunnel::reset_after(Clock::duration delay, const std::shared_ptr<ForwardedPort>& port) {
  if (port->connections() == 0) return;
  loop_.after(delay, [this, port] {
    std::vector<uint64_t> ids;
    for (const auto& [id, client] : clients_)
      if (client->port == port) ids.push_back(id);
    for (const uint64_t id : ids) mux_->reset(id);
  });
}

void Tunnel::open(const std::shared_ptr<Client>& client, uint64_t connection) {
  if (connection != link_.connection()) return client->port->set_problem(kForwardCutOff);
  if (connection != connection_) {
    drop_stale_connections();
    connection_ = connection;
    mux_.emplace(loop_, static_cast<Owner&>(*this)).renew_credit();
  }
  const uint64_t id = ++last_id_;
  clients_.emplace(id, client);
  send_in_order(msg::ConnectPort{.id = id, .port = client->port->numbers().remote}, 0);
  mux_->add(id);
  mux_->attach(id, std::move(client->socket));
}

void Tunnel::on_connected(const msg::PortConnected& event) {
  const auto found = clients_.find(event.id);
  if (found == clients_.end()) return;
  ForwardedPort& port = *found->second->port;
  port.set_problem(event.error == 0 ? ""
                                    : explain_connect_error(port.numbers().remote, event.error));
}

// The agent that had the other ends is gone once the link has another connection, or none.
void Tunnel::drop_stale_connections() {
  if (connection_ == link_.connection()) return;
  for (const auto& [id, client] : clients_) client->port->set_problem(kForwardCutOff);
  mux_.reset();
  clients_.clear();
  connection_ = 0;
}

Status Tunnel::deliver(size_t size, std::function<Status()> apply) {
  const size_t cost = size + SocketMux::kSegmentCost;
  if (inbox_size_ + cost > kMaxTunnelBacklog)
    return Error{EPROTO, "a forwarded port's data went past its credit"};
  inbox_size_ += cost;
  loop_.post([this, cost, apply = std::move(apply), connection = link_.connection()] {
    inbox_size_ -= cost;
    if (!mux_ || connection != connection_ || connection == abandoned_) return;
    if (const Status applied = apply(); !applied)
      abandon(connection, applied.error().within("the sandbox's agent was refused"));
  });
  return {};
}

size_t Tunnel::window() {
  return download_window_.size(link_.window(), link_.status(), Clock::now());
}

// Segments that pace a download skip the queue, so that an upload does not hold them up.
void Tunnel::send(Segment segment) {
  const Segment::Kind kind = segment.kind;
  const size_t size = segment.data.size();
  msg::HostSegment request{.segment = std::move(segment), .window = link_.window()};
  if (kind == Segment::Kind::kCredit)
    send_credit(request);
  else if (kind == Segment::Kind::kPause || kind == Segment::Kind::kResume)
    transmit(request, connection_);
  else
    send_in_order(std::move(request), size);
}

// Credit stands for data that has just arrived, so both windows measure the download by it. A grant
// of many pieces only widens the window, and stands for none.
void Tunnel::send_credit(const msg::HostSegment& request) {
  const size_t bytes = std::min<size_t>(request.segment.credit, 2 * kPieceSize);
  transmit(request, connection_, link_.try_reserve(bytes),
           [this, share = download_window_.granted(bytes, Clock::now())] {
             download_window_.answered(share, link_.status(), Clock::now());
           });
}

template <class Request>
void Tunnel::send_in_order(Request request, size_t size) {
  const size_t cost = size + SocketMux::kSegmentCost;
  if (outbox_size_ + cost > kMaxTunnelBacklog)
    return abandon(connection_, {EPROTO, "the sandbox's agent does not take the data it asks for"});
  outbox_size_ += cost;
  sender_.post([this, request = std::move(request), connection = connection_, size, cost] {
    const bool is_data = size > 0 && connection == link_.connection();
    transmit(request, connection, is_data ? link_.reserve(size).value_or(nullptr) : nullptr);
    outbox_size_ -= cost;
  });
}

template <class Request>
void Tunnel::transmit(const Request& request, uint64_t connection, Permit share,
                      std::function<void()> on_reply) {
  if (connection == abandoned_) return;
  const auto done = [this, connection, on_reply = std::move(on_reply)](const Status& reply) {
    if (!reply) return abandon(connection, reply.error());
    if (on_reply) on_reply();
  };
  const Status sent =
      link_.send(request, done, {.credit = std::move(share), .connection = connection});
  if (!sent) abandon(connection, sent.error());
}

// A stream with a segment missing must not go on, and the two ends no longer agree on the credit.
void Tunnel::abandon(uint64_t connection, const Error& why) {
  if (connection == link_.connection() && abandoned_.exchange(connection) != connection)
    link_.reconnect(why.message);
}

}  // namespace hermitfs
