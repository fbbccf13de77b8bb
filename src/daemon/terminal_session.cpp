#include "daemon/terminal_session.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <csignal>

#include "daemon/requests.h"

namespace hermitfs {
namespace {

class TerminalSession {
 public:
  TerminalSession(Terminal& terminal, ControlConnection& caller)
      : terminal_(terminal), caller_(caller) {}

  // Returns false once the terminal has nothing more to show.
  Result<bool> step() {
    const auto wanted = static_cast<short>(POLLIN | (keys_.empty() ? 0 : POLLOUT));
    std::array<pollfd, 2> watched{{{terminal_.fd(), wanted, 0}, {caller_.fd(), POLLIN, 0}}};
    const bool quiet = ::poll(watched.data(), watched.size(), 200) == 0;
    // A terminal has no lasting end of input, and Ctrl-D ends only one read.
    if (quiet && input_ended_ && keys_.empty()) ::send(terminal_.fd(), "\x04", 1, MSG_NOSIGNAL);
    if (watched[1].revents != 0) TRY(obey(TRY(caller_.receive())));
    if ((watched[0].revents & POLLOUT) != 0) TRY(type());
    return show();
  }

 private:
  Status obey(const ControlMessage& message) {
    if (message.name == ctl::Input::kName) {
      const std::string data = TRY(decode<ctl::Input>(message.payload)).data;
      input_ended_ = data.empty();
      keys_ += data;
    } else if (message.name == ctl::Resize::kName) {
      terminal_.resize(TRY(decode<ctl::Resize>(message.payload)).size);
    } else if (message.name == ctl::Signal::kName) {
      if (terminal_.signal(TRY(decode<ctl::Signal>(message.payload)).number))
        return caller_.send(ctl::SignalDelivered{});
    } else if (message.name == ctl::CloseOutput::kName) {
      std::ignore = terminal_.signal(SIGHUP);
    }
    return {};
  }

  Status type() {
    const ssize_t sent = ::send(terminal_.fd(), keys_.data(), keys_.size(), MSG_NOSIGNAL);
    if (sent <= 0) return {};
    keys_.erase(0, sent);
    return caller_.send(ctl::InputCredit{static_cast<uint64_t>(sent)});
  }

  Result<bool> show() {
    std::array<char, 16384> screen;
    const ssize_t got = ::recv(terminal_.fd(), screen.data(), screen.size(), 0);
    if (got <= 0) return got < 0 && (errno == EAGAIN || errno == EINTR);
    TRY(caller_.send(ctl::Output{OutputStream::kStdout, std::string(screen.data(), got)}));
    return true;
  }

  Terminal& terminal_;
  ControlConnection& caller_;
  std::string keys_;  // bounded by the caller's credit
  bool input_ended_ = false;
};

}  // namespace

Result<int> run_on_lent_terminal(Sandbox& sandbox, Link& link, uint64_t connection,
                                 const CommandSpec& spec, ControlConnection& caller) {
  TRY(link.call(msg::Barrier{}, {.connection = connection}));
  const std::unique_ptr<Terminal> terminal = TRY(sandbox.open_terminal(spec));
  TerminalSession session(*terminal, caller);
  while (link.connection() == connection && TRY(session.step())) continue;
  const std::optional<int> status = terminal->exit_status();
  if (!status)
    return Error{ECONNRESET, "the connection to the sandbox was lost, and the command with it"};
  TRY(link.call(msg::Barrier{}, {.connection = connection}));
  return *status;
}

}  // namespace hermitfs
