#include "agent/frame_socket.h"

#include <poll.h>
#include <sys/socket.h>

#include "base/io.h"

namespace hermitfs {

void FrameSocket::open(UniqueFd socket) {
  socket_ = std::move(socket);
  set_nonblocking(socket_.get());
  const int room = 4 * kPieceSize;
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
  flush();
}

void FrameSocket::close() {
  if (socket_) loop_.unwatch(socket_.get());
  socket_ = {};
}

void FrameSocket::send_encoded(Method method, std::string payload) {
  if (!socket_) return;
  writer_.push({.kind = Frame::Kind::kEvent, .method = method},
               FrameBody::pack(std::move(payload), false));
  flush();
}

// A failed write does not close the socket, since the other end's last messages may be unread.
void FrameSocket::flush() {
  if (!writer_.flush(socket_.get())) writer_ = {};
  loop_.watch(socket_.get(), writer_.queued() > 0 ? POLLIN | POLLOUT : POLLIN, [this] {
    if (writer_.queued() > 0) flush();
    receive();
  });
}

void FrameSocket::receive() {
  bool intact = static_cast<bool>(reader_.fill(socket_.get()));
  while (intact && socket_) {
    const Result<std::optional<Frame>> frame = reader_.next();
    if (frame && !*frame) return;
    intact = static_cast<bool>(frame);
    if (intact) on_message_(**frame);
  }
  if (intact) return;
  close();
  on_hangup_();
}

}  // namespace hermitfs
