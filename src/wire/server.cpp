#include "wire/server.h"

#include <fcntl.h>
#include <poll.h>

#include <condition_variable>
#include <thread>

#include "wire/channel.h"

namespace hermitfs {
namespace {

// The host pings every ten seconds.
constexpr auto kHostSilenceTimeout = 60s;
constexpr auto kHostCheckPeriod = 5s;
constexpr auto kHeartbeatPeriod = 2s;
constexpr size_t kCongestedBytes = 1 << 20;
constexpr size_t kBatchBytes = 16 << 10;

}  // namespace

// The output is a duplicate, so that the loop can watch it apart from an input on the same socket.
Server::Server(EventLoop& loop, int input, int output)
    : loop_(loop), input_(input), output_(::fcntl(output, F_DUPFD_CLOEXEC, 3)) {
  handle<msg::Ping>([](msg::Ping) { return Done{}; });
  handle<msg::Goodbye>([this](msg::Goodbye) {
    journal_->remove();
    loop_.stop();
    return Done{};
  });
}

void Server::run() {
  if (!write_all(output_.get(), kAgentMarker)) return;
  set_nonblocking(input_);
  set_nonblocking(output_.get());
  ::fcntl(input_, F_SETPIPE_SZ, 2 * kPieceSize);
  ::fcntl(output_.get(), F_SETPIPE_SZ, 2 * kPieceSize);
  loop_.watch(input_, POLLIN, [this] { receive(); });
  loop_.after(kHostCheckPeriod, [this] { check_host(); });
  // Removing a huge file can keep the loop from answering pings for longer than the host waits.
  const std::jthread heartbeats([this](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    while (!stopped.wait_for(lock, stop, kHostCheckPeriod, [&] { return stop.stop_requested(); }))
      if (busy_) send_heartbeat_if_due();
  });
  loop_.run();
}

Status Server::begin(const msg::Hello& hello, const std::string& state_folder) {
  if (journal_) return Error{EPROTO, "a second greeting"};
  journal_ = TRY(Journal::take_over(state_folder, hello));
  compress_ = hello.compress;
  return {};
}

void Server::receive() {
  if (!reader_.fill(input_)) return loop_.stop();
  for (;;) {
    const auto frame = reader_.next();
    if (!frame) return loop_.stop();
    if (!*frame) break;
    busy_ = true;
    dispatch(**frame);
    busy_ = false;
  }
  send_batch();
  last_received_ = Clock::now();
  send_heartbeat_if_due();
}

void Server::send_heartbeat_if_due() {
  Lock lock(output_mutex_);
  if (Clock::now() - last_sent_ < kHeartbeatPeriod) return;
  lock.unlock();
  emit(msg::Heartbeat{});
}

void Server::dispatch(const Frame& frame) {
  const auto route = routes_.find(frame.method);
  if (route == routes_.end() || (!journal_ && frame.method != msg::Hello::kMethod))
    return send_failure(frame.id, {EPROTO, "the agent did not expect this request"});
  if (const Status status = route->second(frame); !status) send_failure(frame.id, status.error());
}

void Server::check_host() {
  const bool replaced = journal_ && !fenced([] { return Status(); });
  if (replaced || Clock::now() - last_received_ > kHostSilenceTimeout) return loop_.stop();
  loop_.after(kHostCheckPeriod, [this] { check_host(); });
}

void Server::send_reply(uint64_t id, std::string payload, bool may_wait) {
  if (payload.size() > kMaxMessageSize)
    return send_failure(id, {EMSGSIZE, "a reply is larger than the limit of 2 MiB"});
  send({.kind = Frame::Kind::kReply, .id = id}, std::move(payload), may_wait);
}

void Server::send_failure(uint64_t id, const Error& error) {
  send({.kind = Frame::Kind::kFailure, .id = id}, encode(msg::Failure{error.code, error.message}));
}

void Server::send(const FrameHeader& header, std::string payload, bool may_wait) {
  const FrameBody body = FrameBody::pack(std::move(payload), compress_);
  const Lock lock(output_mutex_);
  writer_.push(header, body);
  if (!may_wait || writer_.queued() >= kBatchBytes) start_flush();
}

void Server::send_batch() {
  const Lock lock(output_mutex_);
  if (writer_.queued() > 0 && !awaiting_room_) start_flush();
}

void Server::start_flush() {
  last_sent_ = Clock::now();
  if (!writer_.flush(output_.get())) return loop_.stop();
  if (writer_.queued() == 0 || std::exchange(awaiting_room_, true)) return;
  loop_.post([this] { loop_.watch(output_.get(), POLLOUT, [this] { flush(); }); });
}

void Server::flush() {
  const Lock lock(output_mutex_);
  if (!writer_.flush(output_.get())) return loop_.stop();
  awaiting_room_ = writer_.queued() > 0;
  if (!awaiting_room_) loop_.unwatch(output_.get());
}

bool Server::congested() const {
  const Lock lock(output_mutex_);
  return writer_.queued() > kCongestedBytes;
}

}  // namespace hermitfs
