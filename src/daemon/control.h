#pragma once

// The control socket, over which the command line talks to a mount's daemon. A connection carries
// one request. A message is a record with a `kName`; a request also has a `Reply` type.
//
//   In the daemon:  server.handle<ctl::Undo>([](ctl::Undo request, ProgressSink& caller) { ... });
//   In a command:   TRY(TRY(find_mount(folder)).call(ctl::Undo{}, console));

#include <mutex>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/codec.h"
#include "base/unique_fd.h"
#include "daemon/progress_sink.h"

namespace hermitfs {

struct ControlMessage {
  std::string name;
  std::string payload;
  HERMITFS_FIELDS(name, payload)

  template <class Message>
  static ControlMessage of(const Message& message) {
    return {std::string(Message::kName), encode(message)};
  }
};

// Either end of a connection. Any thread may send, and one at a time may receive. As an
// ProgressSink it passes what it is told to the other end, and progress only as often as an eye can
// follow.
class ControlConnection final : public ProgressSink {
 public:
  explicit ControlConnection(UniqueFd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }
  bool peer_left() const;

  template <class Message>
  Status send(const Message& message) {
    return transmit(ControlMessage::of(message));
  }
  // ECONNRESET once the other end has left.
  Result<ControlMessage> receive();

  // The answering end's last message.
  template <class Reply>
  void reply(const Result<Reply>& result) {
    conclude(result ? Result<std::string>(encode(*result)) : result.error());
  }
  void conclude(const Result<std::string>& encoded_reply);

  // The asking end. What the other end says meanwhile goes to `audience`.
  template <class Reply>
  Result<Reply> await_reply(ProgressSink& progress_sink) {
    return decode<Reply>(TRY(await_conclusion(progress_sink)));
  }
  // One step of await_reply(): the encoded reply, or nothing if `message` was for `audience`.
  static Result<std::optional<std::string>> interpret(ControlMessage message,
                                                      ProgressSink& progress_sink);

  void notice(const std::string& text) override;
  void progress(const ctl::Progress& progress) override;

 private:
  Status transmit(const ControlMessage& message);
  Result<std::string> await_conclusion(ProgressSink& progress_sink);
  Result<std::string> read_exactly(size_t size);

  UniqueFd socket_;
  std::mutex sending_;  // keeps messages whole, and guards next_progress_
  Clock::time_point next_progress_;
};

}  // namespace hermitfs
