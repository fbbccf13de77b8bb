#include "wire/control_connection.h"

#include <poll.h>

#include <cstring>

#include "wire/protocol.h"

namespace hermitfs {
namespace {

constexpr const char* kReplyName = "reply";
constexpr const char* kFailureName = "failure";
constexpr const char* kNoticeName = "notice";

// A daemon outlives an upgrade of the program, so each message says which format it is in.
constexpr uint32_t kControlFormat = 1;
constexpr uint32_t kMaxControlMessage = 64 << 20;
constexpr auto kProgressInterval = 50ms;

struct ControlHeader {
  uint32_t format = kControlFormat;
  uint32_t size = 0;
};

}  // namespace

Result<ucred> ControlConnection::peer_credentials() const {
  ucred peer{};
  socklen_t size = sizeof peer;
  TRY(check_call(::getsockopt(fd(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "the control socket"));
  return peer;
}

Status ControlConnection::send_message(const ControlMessage& message) {
  const std::string body = encode(message);
  if (body.size() > kMaxControlMessage) return Error{E2BIG, "a control message is over 64 MiB"};
  const ControlHeader header{.size = static_cast<uint32_t>(body.size())};
  const Lock lock(send_mutex_);
  return write_all(fd(), std::string(reinterpret_cast<const char*>(&header), sizeof header) + body);
}

Result<std::string> ControlConnection::read_exactly(size_t size) {
  std::string bytes(size, '\0');
  for (size_t have = 0; have < size;) {
    const ssize_t got = TEMP_FAILURE_RETRY(::recv(fd(), &bytes[have], size - have, MSG_WAITALL));
    if (got <= 0) return Error{ECONNRESET, "the mount's daemon ended before it answered"};
    have += got;
  }
  return bytes;
}

Result<ControlMessage> ControlConnection::receive() {
  ControlHeader header;
  std::memcpy(&header, TRY(read_exactly(sizeof header)).data(), sizeof header);
  if (header.format != kControlFormat || header.size > kMaxControlMessage)
    return Error{EPROTO, "another version of hermitfs made this mount; unmount and mount it again"};
  return decode<ControlMessage>(TRY(read_exactly(header.size)));
}

// This and the next two ignore a failed send, which only means that the caller has left.
void ControlConnection::send_reply(const Result<std::string>& reply) {
  if (reply)
    (void)send_message({kReplyName, *reply});
  else
    (void)send_message({kFailureName, encode(msg::Failure{reply.code(), reply.error().message})});
}

void ControlConnection::notice(const std::string& text) {
  (void)send_message({kNoticeName, encode(text)});
}

void ControlConnection::progress(const ProgressUpdate& update) {
  {
    const Lock lock(send_mutex_);
    if (Clock::now() < next_progress_ && update.done != update.total) return;
    next_progress_ = Clock::now() + kProgressInterval;
  }
  // A caller that is suspended must not hold up the work.
  if (poll_fd(fd(), POLLOUT)) (void)send(update);
}

Result<std::string> ControlConnection::await_encoded_reply(ProgressSink& sink,
                                                           const MessageHandler& on_other) {
  for (;;) {
    ControlMessage message = TRY(receive());
    if (message.name == kReplyName) return std::move(message.payload);
    if (message.name == kFailureName) {
      msg::Failure failure = TRY(decode<msg::Failure>(message.payload));
      return Error{failure.code, std::move(failure.message)};
    }
    if (message.name == kNoticeName)
      sink.notice(TRY(decode<std::string>(message.payload)));
    else if (message.is<ProgressUpdate>())
      sink.progress(TRY(decode<ProgressUpdate>(message.payload)));
    else if (on_other)
      TRY(on_other(message));
  }
}

}  // namespace hermitfs
