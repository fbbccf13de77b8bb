#pragma once

// The control socket, over which the command line talks to a mount's daemon. A connection carries
// one request. A message is a record with a `kName`; a request also has a `Reply` type.
//
//   In the daemon:  server.handle<ctl::Undo>([](ctl::Undo request, ProgressSink& caller) { ... });
//   In a command:   TRY(TRY(find_mount(folder)).call(ctl::Undo{}, console));

#include <sys/socket.h>

#include <functional>
#include <string>

#include "base/clock.h"
#include "base/codec.h"
#include "base/io.h"
#include "base/mutex.h"
#include "base/progress_sink.h"

namespace hermitfs {

struct ControlMessage {
  std::string name;
  std::string payload;
  HERMITFS_FIELDS(name, payload)

  template <class Message>
  bool is() const {
    return name == Message::kName;
  }
};

// Either end of a connection. Any thread may send, and one at a time may receive. As a ProgressSink
// it forwards to the other end, with progress throttled.
class ControlConnection final : public ProgressSink {
 public:
  using MessageHandler = std::function<Status(const ControlMessage&)>;

  explicit ControlConnection(UniqueFd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }
  bool peer_left() const { return poll_fd(fd(), 0); }
  Result<ucred> peer_credentials() const;

  template <class Message>
  Status send(const Message& message) {
    return send_message({std::string(Message::kName), encode(message)});
  }
  // ECONNRESET once the other end has left.
  Result<ControlMessage> receive();

  // The daemon's last message. `reply` is encoded already.
  void send_reply(const Result<std::string>& reply);
  // Receives up to the daemon's reply. Notices and progress go to `sink`, and any other message to
  // `on_other`.
  template <class Reply>
  Result<Reply> await_reply(ProgressSink& sink, const MessageHandler& on_other = nullptr) {
    return decode<Reply>(TRY(await_encoded_reply(sink, on_other)));
  }

  void notice(const std::string& text) override;
  void progress(const ProgressUpdate& update) override;

 private:
  Status send_message(const ControlMessage& message);
  Result<std::string> await_encoded_reply(ProgressSink& sink, const MessageHandler& on_other);
  Result<std::string> read_exactly(size_t size);

  UniqueFd socket_;
  Mutex send_mutex_;  // also keeps two messages from interleaving
  Clock::time_point next_progress_ GUARDED_BY(send_mutex_);
};

}  // namespace hermitfs
