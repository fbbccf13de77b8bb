#include "daemon/control.h"

#include <poll.h>
#include <sys/socket.h>

#include <cstring>

#include "base/io.h"

namespace hermitfs {
namespace ctl {
namespace {

struct Notice {
  static constexpr std::string_view kName = "notice";
  std::string text;
  HERMITFS_FIELDS(text)
};

struct Failure {
  static constexpr std::string_view kName = "failure";
  int code = 0;
  std::string message;
  HERMITFS_FIELDS(code, message)
};

constexpr std::string_view kReplyName = "reply";

}  // namespace
}  // namespace ctl

namespace {

// A daemon outlives an upgrade of the program, so each message says which format it is in.
constexpr uint32_t kControlFormat = 1;
constexpr uint32_t kMaxControlMessage = 64 << 20;
constexpr auto kProgressInterval = 50ms;

struct ControlHeader {
  uint32_t format = kControlFormat;
  uint32_t size = 0;
};

}  // namespace

bool ControlConnection::peer_left() const {
  pollfd state{fd(), 0, 0};
  return ::poll(&state, 1, 0) > 0;
}

Status ControlConnection::transmit(const ControlMessage& message) {
  const std::string body = encode(message);
  if (body.size() > kMaxControlMessage) return Error{E2BIG, "a control message is over 64 MiB"};
  const ControlHeader header{.size = static_cast<uint32_t>(body.size())};
  const std::lock_guard lock(sending_);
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

// Here and in the next two, a caller that has left has no use for what it missed.
void ControlConnection::conclude(const Result<std::string>& encoded_reply) {
  if (encoded_reply)
    (void)transmit({std::string(ctl::kReplyName), *encoded_reply});
  else
    (void)send(ctl::Failure{encoded_reply.code(), encoded_reply.error().message});
}

void ControlConnection::notice(const std::string& text) { (void)send(ctl::Notice{text}); }

void ControlConnection::progress(const ctl::Progress& progress) {
  {
    const std::lock_guard lock(sending_);
    if (Clock::now() < next_progress_ && progress.done != progress.total) return;
    next_progress_ = Clock::now() + kProgressInterval;
  }
  // A caller that is suspended must not hold up the work.
  pollfd room{fd(), POLLOUT, 0};
  if (::poll(&room, 1, 0) > 0) (void)send(progress);
}

Result<std::optional<std::string>> ControlConnection::interpret(ControlMessage message,
                                                                ProgressSink& progress_sink) {
  if (message.name == ctl::kReplyName) return std::move(message.payload);
  if (message.name == ctl::Failure::kName) {
    ctl::Failure failure = TRY(decode<ctl::Failure>(message.payload));
    return Error{failure.code, std::move(failure.message)};
  }
  if (message.name == ctl::Notice::kName)
    progress_sink.notice(TRY(decode<ctl::Notice>(message.payload)).text);
  if (message.name == ctl::Progress::kName)
    progress_sink.progress(TRY(decode<ctl::Progress>(message.payload)));
  return std::nullopt;
}

Result<std::string> ControlConnection::await_conclusion(ProgressSink& progress_sink) {
  for (;;)
    if (auto reply = TRY(interpret(TRY(receive()), progress_sink))) return std::move(*reply);
}

}  // namespace hermitfs
