#include "wire/socket_mux.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "wire/loopback.h"
#include "wire/window.h"

namespace hermitfs {
namespace {

// With less credit than this, a read waits for more, so that a stream is not cut into crumbs.
constexpr size_t kMinCreditToRead = SocketMux::kMinCredit / 4;

}  // namespace

SocketMux::~SocketMux() {
  for (const auto& [id, connection] : connections_) loop_.unwatch(connection.socket.get());
}

void SocketMux::attach(uint64_t id, UniqueFd socket) {
  const int on = 1;
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  connections_.at(id).socket = std::move(socket);
  on_ready(id);
}

void SocketMux::reset(uint64_t id) {
  owner_.send({Segment::Kind::kReset, id});
  remove(id);
}

void SocketMux::remove(uint64_t id) {
  Connection& connection = connections_.at(id);
  loop_.unwatch(connection.socket.get());
  drop_unwritten(connection);
  if (connection.awaits_turn) std::erase(turns_, id);
  connections_.erase(id);
  owner_.closed(id);
}

Status SocketMux::receive(Segment segment) {
  const uint64_t id = segment.id;
  if (segment.kind == Segment::Kind::kData) {
    received_ += segment.data.size() + kSegmentCost;
    if (received_ > granted_) return Error{EPROTO, "a forwarded port's data went past its credit"};
  }
  if (segment.kind == Segment::Kind::kCredit) {
    credit_ += std::min<uint64_t>(segment.credit, Window::kMaxSize - credit_);
    take_turns();
  } else if (const auto found = connections_.find(id); found != connections_.end()) {
    TRY(apply(std::move(segment), found->second));
  }
  renew_credit();
  return {};
}

Status SocketMux::apply(Segment segment, Connection& connection) {
  switch (segment.kind) {
    case Segment::Kind::kData:
      if (connection.peer_ended || received_ > connection.pause_limit.value_or(granted_))
        return Error{EPROTO, "a forwarded connection's data came after its end or its pause"};
      buffered_ += segment.data.size() + kSegmentCost;
      connection.unwritten.push_back(std::move(segment.data));
      break;
    case Segment::Kind::kEnd:
      connection.peer_ended = true;
      break;
    case Segment::Kind::kPause:
    case Segment::Kind::kResume:
      connection.paused = segment.kind == Segment::Kind::kPause;
      break;
    case Segment::Kind::kReset:
      remove(segment.id);
      return {};
    default:
      return Error{EPROTO, "a forwarded connection's segment is of no known kind"};
  }
  advance(segment.id);
  return {};
}

// Credit is granted in large steps, so that a short exchange needs no grant at all.
void SocketMux::renew_credit() {
  const size_t room = kBufferSize - std::min(kBufferSize, buffered_);
  const size_t wanted = std::clamp(std::min(room, owner_.window()), kMinCredit, Window::kMaxSize);
  const uint64_t unused = granted_ - received_;
  if (unused + std::min(wanted / 4, kPieceSize) > wanted) return;
  granted_ += wanted - unused;
  owner_.send({.kind = Segment::Kind::kCredit, .credit = wanted - unused});
}

void SocketMux::on_ready(uint64_t id) {
  if (Connection& connection = connections_.at(id); connection.wants_to_read()) {
    connection.awaits_turn = true;
    turns_.push_back(id);
  }
  advance(id);
  take_turns();
}

void SocketMux::take_turns() {
  while (!turns_.empty() && credit_ >= kMinCreditToRead) {
    const uint64_t id = turns_.front();
    turns_.pop_front();
    Connection& connection = connections_.at(id);
    connection.awaits_turn = false;
    if (!connection.paused) read_from(id, connection);
  }
}

void SocketMux::read_from(uint64_t id, Connection& connection) {
  read_buffer_.resize(kPieceSize);
  const ssize_t got = ::read(connection.socket.get(), read_buffer_.data(),
                             std::min(kPieceSize, credit_ - kSegmentCost));
  if (got > 0) {
    credit_ -= got + kSegmentCost;
    owner_.send({Segment::Kind::kData, id, read_buffer_.substr(0, got)});
  } else if (got == 0 && !connection.write_failed) {  // a failed write has taken the socket's error
    connection.read_ended = true;
    owner_.send({Segment::Kind::kEnd, id});
  } else if (got == 0 || (errno != EAGAIN && errno != EINTR)) {
    return reset(id);
  }
  advance(id);
}

void SocketMux::write_to(Connection& connection) {
  while (!connection.unwritten.empty() && !connection.write_failed) {
    const std::string& data = connection.unwritten.front();
    const ssize_t sent = ::send(connection.socket.get(), data.data() + connection.written,
                                data.size() - connection.written, MSG_NOSIGNAL);
    if (sent < 0 && (errno == EAGAIN || errno == EINTR)) return;
    connection.write_failed = sent < 0;
    connection.written += std::max<ssize_t>(sent, 0);
    if (connection.written < data.size()) continue;
    buffered_ -= data.size() + kSegmentCost;
    connection.unwritten.pop_front();
    connection.written = 0;
  }
  if (connection.write_failed) return drop_unwritten(connection);
  if (!connection.peer_ended || connection.write_ended) return;
  // The kernel now has all that was meant for this socket, and may deliver it whatever happens.
  connection.write_ended = true;
  ::shutdown(connection.socket.get(), SHUT_WR);
  reset_on_close(connection.socket.get(), false);
}

void SocketMux::drop_unwritten(Connection& connection) {
  for (const std::string& data : connection.unwritten) buffered_ -= data.size() + kSegmentCost;
  connection.unwritten.clear();
}

void SocketMux::advance(uint64_t id) {
  Connection& connection = connections_.at(id);
  if (connection.socket) write_to(connection);
  // After a failed write, what the program said before it left is still passed on. A server that
  // refuses an upload says why in this way.
  if (connection.write_failed && (connection.read_ended || connection.paused)) return reset(id);
  if (connection.read_ended && connection.write_ended) return remove(id);

  const bool full = !connection.unwritten.empty();
  if (full != connection.pause_limit.has_value()) {
    connection.pause_limit.reset();
    if (full) connection.pause_limit = granted_;
    owner_.send({full ? Segment::Kind::kPause : Segment::Kind::kResume, id});
  }

  if (!connection.socket) return;
  const short events = (connection.wants_to_read() ? POLLIN : 0) | (full ? POLLOUT : 0);
  if (events == 0)
    loop_.unwatch(connection.socket.get());
  else
    loop_.watch(connection.socket.get(), events, [this, id] { on_ready(id); });
}

}  // namespace hermitfs
