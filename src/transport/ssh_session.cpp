#include "transport/ssh_session.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <list>
#include <thread>

#include "base/io.h"
#include "base/mutex.h"
#include "transport/process_channel.h"
#include "transport/ssh_transport.h"

namespace hermitfs {
namespace {

// More than the Link keeps in flight, so that SSH's own flow control never holds it up.
constexpr unsigned kSshWindow = 8 << 20;
// Past this, channels are not read from, and their writers wait.
constexpr size_t kMaxUnsent = 128 << 10;

// Bytes between a socket and an SSH channel. libssh2 wants a write that gave EAGAIN repeated with
// the very same bytes, so the buffer is refilled only when empty.
class RelayBuffer {
 public:
  bool empty() const { return begin_ == end_; }

  // Both return what `move` did: a count, or else a failure's negative number.
  template <class Move>
  ssize_t fill(Move move) {
    const ssize_t count = move(bytes_.data(), bytes_.size());
    begin_ = 0;
    end_ = std::max<ssize_t>(count, 0);
    return count;
  }
  template <class Move>
  ssize_t drain(Move move) {
    const ssize_t count = move(bytes_.data() + begin_, end_ - begin_);
    begin_ += std::max<ssize_t>(count, 0);
    return count;
  }

 private:
  std::array<char, 64 << 10> bytes_;
  size_t begin_ = 0;
  size_t end_ = 0;
};

// Relays one SSH channel to a socket, on the session's thread. Other threads use only its public
// data members.
class ChannelRelay {
 public:
  ChannelRelay(std::string command, std::optional<TerminalSize> terminal, UniqueFd socket)
      : size(terminal.value_or(TerminalSize{})),
        command_(std::move(command)),
        terminal_(terminal),
        socket_(std::move(socket)) {
    set_nonblocking(socket_.get());
  }

  StderrTail errors;
  std::atomic<TerminalSize> size;  // the size that the terminal should have
  std::atomic<int> exit_status = -1;

  bool is_opening() const { return phase_ == Phase::kOpening; }
  bool is_closed() const { return phase_ == Phase::kClosed; }
  void hang_up() { socket_ = {}; }

  // Does what needs no waiting, and returns whether that was anything.
  bool advance(SshTransport& transport) {
    switch (phase_) {
      case Phase::kOpening:
        return passed(transport, open(transport.session()), Phase::kAskingForTerminal);
      case Phase::kAskingForTerminal:
        return passed(transport, ask_for_terminal(), Phase::kStarting);
      case Phase::kStarting:
        return passed(transport,
                      ::libssh2_channel_process_startup(channel_, "exec", 4, command_.data(),
                                                        command_.size()),
                      Phase::kRunning);
      case Phase::kRunning:
        return carry(transport);
      case Phase::kEnding:
        return await_exit();
      default:
        hang_up();
        if (channel_ != nullptr && ::libssh2_channel_free(channel_) == LIBSSH2_ERROR_EAGAIN)
          return false;
        phase_ = Phase::kClosed;
        return true;
    }
  }

  pollfd interest(const SshTransport& transport) const {
    const bool takes = upward_.empty() && transport.unsent() < kMaxUnsent;
    const auto events =
        static_cast<short>((takes ? POLLIN : 0) | (downward_.empty() ? 0 : POLLOUT));
    return {phase_ == Phase::kRunning && events != 0 ? socket_.get() : -1, events, 0};
  }

 private:
  enum class Phase {
    kOpening,
    kAskingForTerminal,
    kStarting,
    kRunning,
    kEnding,
    kClosing,
    kClosed
  };

  bool passed(const SshTransport& transport, int outcome, Phase next) {
    if (outcome == LIBSSH2_ERROR_EAGAIN) return false;
    if (outcome != 0) errors.add(transport.error_text());
    phase_ = outcome == 0 ? next : Phase::kClosing;
    return true;
  }

  int open(LIBSSH2_SESSION* session) {
    channel_ = ::libssh2_channel_open_ex(session, "session", 7, kSshWindow,
                                         LIBSSH2_CHANNEL_PACKET_DEFAULT, nullptr, 0);
    return channel_ != nullptr ? 0 : ::libssh2_session_last_errno(session);
  }

  int ask_for_terminal() {
    if (!terminal_) return 0;
    return ::libssh2_channel_request_pty_ex(channel_, "xterm", 5, nullptr, 0, terminal_->columns,
                                            terminal_->rows, 0, 0);
  }

  bool carry(const SshTransport& transport) {
    follow_size();
    bool moved = read_stderr();
    moved |= carry_down();
    if (phase_ == Phase::kRunning) moved |= carry_up(transport);
    return moved || phase_ != Phase::kRunning;
  }

  void follow_size() {
    const TerminalSize wanted = size;
    if (terminal_ && terminal_->fields() != wanted.fields() &&
        ::libssh2_channel_request_pty_size(channel_, wanted.columns, wanted.rows) !=
            LIBSSH2_ERROR_EAGAIN)
      terminal_ = wanted;
  }

  // The status comes between the end of the output and the close. Only a terminal waits for it.
  bool await_exit() {
    const int outcome = terminal_ ? ::libssh2_channel_wait_closed(channel_) : -1;
    if (outcome == LIBSSH2_ERROR_EAGAIN) return false;
    if (outcome == 0) exit_status = ::libssh2_channel_get_exit_status(channel_) & 0xff;
    phase_ = Phase::kClosing;
    return true;
  }

  // This read also keeps the connection drained while the socket is full.
  bool read_stderr() {
    std::array<char, 1024> text;
    const ssize_t got = ::libssh2_channel_read_stderr(channel_, text.data(), text.size());
    if (got > 0) errors.add({text.data(), static_cast<size_t>(got)});
    return from_ssh(got);
  }

  bool carry_down() {
    if (downward_.empty() && !from_ssh(downward_.fill([&](char* data, size_t room) {
          return ::libssh2_channel_read(channel_, data, room);
        }))) {
      if (::libssh2_channel_eof(channel_) != 0) phase_ = Phase::kEnding;
      return false;
    }
    return from_socket(downward_.drain([&](const char* data, size_t count) {
      return ::send(socket_.get(), data, count, MSG_NOSIGNAL);
    }));
  }

  bool carry_up(const SshTransport& transport) {
    if (transport.unsent() >= kMaxUnsent) return false;
    if (upward_.empty() && !from_socket(upward_.fill([&](char* data, size_t room) {
          return ::recv(socket_.get(), data, room, 0);
        })))
      return false;
    return from_ssh(upward_.drain([&](const char* data, size_t count) {
      return ::libssh2_channel_write(channel_, data, count);
    }));
  }

  // These two say whether bytes moved, and close the relay if that side has failed.
  bool from_ssh(ssize_t count) {
    if (count < 0 && count != LIBSSH2_ERROR_EAGAIN) phase_ = Phase::kClosing;
    return count > 0;
  }
  bool from_socket(ssize_t count) {
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) phase_ = Phase::kClosing;
    return count > 0;
  }

  const std::string command_;
  std::optional<TerminalSize> terminal_;  // as the server knows it
  UniqueFd socket_;
  Phase phase_ = Phase::kOpening;
  LIBSSH2_CHANNEL* channel_ = nullptr;
  RelayBuffer upward_;
  RelayBuffer downward_;
};

class PumpedSession final : public SshSession, public std::enable_shared_from_this<PumpedSession> {
 public:
  explicit PumpedSession(std::unique_ptr<SshTransport> transport)
      : transport_(std::move(transport)),
        pump_([this](const std::stop_token& stop) { pump(stop); }) {}

  ~PumpedSession() override {
    pump_.request_stop();
    wakeup_.notify();
  }

  Result<std::unique_ptr<SshChannel>> open(const std::string& command,
                                           std::optional<TerminalSize> terminal) override {
    SocketPair sockets = TRY(SocketPair::open());
    auto relay = std::make_shared<ChannelRelay>(command, terminal, std::move(sockets.far));
    const Lock lock(mutex_);
    if (ended_) return Error{kShellClosed, "the SSH connection has ended"};
    new_relays_.push_back(relay);
    wakeup_.notify();
    return std::make_unique<RelayedChannel>(shared_from_this(), relay, std::move(sockets.near));
  }

 private:
  using Relays = std::list<std::shared_ptr<ChannelRelay>>;

  class RelayedChannel final : public SshChannel {
   public:
    RelayedChannel(std::shared_ptr<PumpedSession> session, std::shared_ptr<ChannelRelay> relay,
                   UniqueFd socket)
        : session_(std::move(session)), relay_(std::move(relay)), socket_(std::move(socket)) {}

    int read_fd() const override { return socket_.get(); }
    int write_fd() const override { return socket_.get(); }
    std::string stderr_tail() override {
      const std::string errors = relay_->errors.text();
      return errors.empty() ? session_->transport_->proxy_stderr() : errors;
    }
    void resize(TerminalSize size) override {
      relay_->size = size;
      session_->wakeup_.notify();
    }
    std::optional<int> exit_status() const override {
      const int status = relay_->exit_status;
      return status < 0 ? std::nullopt : std::optional(status);
    }

   private:
    std::shared_ptr<PumpedSession> session_;
    std::shared_ptr<ChannelRelay> relay_;
    UniqueFd socket_;
  };

  void pump(const std::stop_token& stop) {
    Relays relays;
    while (!stop.stop_requested() && !transport_->ended()) {
      admit(relays);
      if (!advance(relays)) wait(relays);
    }
    const Lock lock(mutex_);
    ended_ = true;
    relays.splice(relays.end(), new_relays_);
    for (const auto& relay : relays) relay->hang_up();
  }

  void admit(Relays& relays) {
    const Lock lock(mutex_);
    relays.splice(relays.end(), new_relays_);
  }

  // What one relay's call read from the server may be another's, so that counts as progress too.
  bool advance(Relays& relays) {
    const uint64_t received_before = transport_->received();
    bool progressed = false;
    for (const auto& relay : relays) {
      progressed |= relay->advance(*transport_);
      if (relay->is_opening()) break;  // libssh2 opens one channel at a time
    }
    relays.remove_if([](const auto& relay) { return relay->is_closed(); });
    const size_t unsent = transport_->unsent();
    transport_->flush();
    return progressed || transport_->received() != received_before ||
           (unsent >= kMaxUnsent && transport_->unsent() < kMaxUnsent);
  }

  void wait(const Relays& relays) {
    std::vector<pollfd> watched{{wakeup_.fd(), POLLIN, 0}};
    if (!relays.empty()) watched.push_back({transport_->read_fd(), POLLIN, 0});
    if (transport_->unsent() > 0) watched.push_back({transport_->write_fd(), POLLOUT, 0});
    for (const auto& relay : relays) watched.push_back(relay->interest(*transport_));
    if (!transport_->ended()) ::poll(watched.data(), watched.size(), -1);
    if (watched[0].revents != 0) wakeup_.clear();
  }

  const std::unique_ptr<SshTransport> transport_;
  Mutex mutex_;
  Relays new_relays_ GUARDED_BY(mutex_);
  bool ended_ GUARDED_BY(mutex_) = false;
  EventFd wakeup_;
  std::jthread pump_;
};

}  // namespace

Result<std::shared_ptr<SshSession>> SshSession::connect(const SshConfig& config,
                                                        const Deadline& deadline) {
  return std::make_shared<PumpedSession>(TRY(SshTransport::connect(config, deadline)));
}

}  // namespace hermitfs
