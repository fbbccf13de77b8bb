#pragma once

#include <functional>
#include <string>

#include "base/codec.h"
#include "base/unique_fd.h"
#include "wire/event_loop.h"
#include "wire/frame.h"

namespace hermitfs {

// Either end of a connection between the agent and a supervisor: messages with no replies, on the
// loop's thread. It never waits, so credit must bound what is sent. A callback may close it, but
// must not destroy it.
class FrameSocket {
 public:
  FrameSocket(EventLoop& loop, std::function<void(const Frame&)> on_message,
              std::function<void()> on_hangup)
      : loop_(loop), on_message_(std::move(on_message)), on_hangup_(std::move(on_hangup)) {}
  FrameSocket(const FrameSocket&) = delete;
  FrameSocket& operator=(const FrameSocket&) = delete;
  ~FrameSocket() { close(); }

  void open(UniqueFd socket);
  bool is_open() const { return static_cast<bool>(socket_); }
  void close();

  // It does nothing unless the socket is open.
  template <class Message>
  void send(const Message& message) {
    send_encoded(Message::kMethod, encode(message));
  }

 private:
  void send_encoded(Method method, std::string payload);
  void flush();
  void receive();

  EventLoop& loop_;
  const std::function<void(const Frame&)> on_message_;
  const std::function<void()> on_hangup_;
  UniqueFd socket_;
  FrameReader reader_;
  FrameWriter writer_;
};

}  // namespace hermitfs
