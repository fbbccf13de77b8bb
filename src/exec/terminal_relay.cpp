#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <csignal>
#include <thread>

#include "base/interrupt.h"
#include "base/io.h"
#include "exec/relay.h"

namespace hermitfs {
namespace {

constexpr int kTerminalPollMs = 200;

Error terminal_lost() {
  return {ECONNRESET,
          "the sandbox's terminal was lost with its connection, and the command with it; without "
          "--pty, a command outlives a connection"};
}

// Keys and the screen go over the provider's channel. Signals and the end go through the agent.
class TerminalRelay {
 public:
  TerminalRelay(Terminal& terminal, RemoteCommand& command, ControlConnection& caller)
      : terminal_(terminal), command_(command), caller_(caller) {}

  Result<int> run() {
    std::jthread listener([this](const std::stop_token& stop) {
      const InterruptScope scope([&] { return stop.stop_requested(); });
      agent_status_ = listen_to_agent();
      agent_done_ = true;
      wakeup_.notify();
    });
    const Status served = serve();
    if (!terminal_.exit_status()) end_command();
    const std::optional<int> status = terminal_.exit_status();
    exited_ = status.has_value();
    if (status)
      command_.note_exit();
    else
      listener.request_stop();
    listener.join();
    if (status || agent_status_.code() != EINTR) TRY(agent_status_);
    TRY(served);
    return status ? Result<int>(*status) : terminal_lost();
  }

 private:
  // The caller counts the signals that are confirmed, so it must not hear of the SIGHUP that
  // handle_request() sends.
  Status listen_to_agent() {
    for (;;) {
      const RemoteCommand::Event event = TRY(command_.next());
      if (std::holds_alternative<msg::CommandEnded>(event)) return {};
      if (const auto* connection = std::get_if<RemoteCommand::ConnectionChanged>(&event)) {
        if (!connection->lost && !exited_ && !terminal_.answers()) return terminal_lost();
        (void)caller_.send(ctl::ConnectionChanged{connection->lost});
      } else if (std::holds_alternative<RemoteCommand::SignalDelivered>(event) &&
                 !hangup_unconfirmed_.exchange(false)) {
        (void)caller_.send(ctl::SignalDelivered{});
      }
    }
  }

  Status serve() {
    // A caller that gave up while the terminal was opened must not have its command run after all.
    if (caller_.peer_left()) return Error{EINTR, "interrupted"};
    TRY(terminal_.start());
    for (auto deadline = Clock::time_point::max(); !agent_done_ && Clock::now() < deadline;) {
      TRY(poll_once());
      std::optional<std::string> screen = terminal_.read();
      if (!screen) break;
      if (!screen->empty())
        TRY(caller_.send(ctl::Output{OutputStream::kStdout, std::move(*screen)}));
      if (terminal_.exit_status()) deadline = std::min(deadline, Clock::now() + kOutputGrace);
    }
    return {};
  }

  // The channel stays open while the command cleans up, since closing it may kill the command.
  void end_command() {
    command_.terminate();
    while (!agent_done_ && !terminal_.exit_status() && terminal_.read()) {
      std::array<pollfd, 2> watched{{{terminal_.fd(), POLLIN, 0}, {wakeup_.fd(), POLLIN, 0}}};
      ::poll(watched.data(), watched.size(), -1);
    }
  }

  Status poll_once() {
    const auto wanted = static_cast<short>(POLLIN | (keys_.empty() ? 0 : POLLOUT));
    std::array<pollfd, 3> watched{
        {{terminal_.fd(), wanted, 0}, {caller_.fd(), POLLIN, 0}, {wakeup_.fd(), POLLIN, 0}}};
    const bool timed_out = ::poll(watched.data(), watched.size(), kTerminalPollMs) == 0;
    // Ctrl-D ends only one read, so it is typed again and again once the caller's input has ended.
    if (timed_out && input_ended_ && keys_.empty()) ::send(terminal_.fd(), "\x04", 1, MSG_NOSIGNAL);
    if (watched[1].revents != 0) TRY(handle_request(TRY(caller_.receive())));
    return (watched[0].revents & POLLOUT) != 0 ? send_keys() : Status();
  }

  Status handle_request(const ControlMessage& message) {
    if (message.is<ctl::Input>()) {
      const std::string data = TRY(decode<ctl::Input>(message.payload)).data;
      input_ended_ = data.empty();
      keys_ += data;
    } else if (message.is<ctl::Resize>()) {
      terminal_.resize(TRY(decode<ctl::Resize>(message.payload)).size);
    } else if (message.is<ctl::Signal>()) {
      command_.signal(TRY(decode<ctl::Signal>(message.payload)).number);
    } else if (message.is<ctl::CloseOutput>() && !std::exchange(hung_up_, true)) {
      hangup_unconfirmed_ = true;
      command_.signal(SIGHUP);
    }
    return {};
  }

  Status send_keys() {
    const ssize_t sent = ::send(terminal_.fd(), keys_.data(), keys_.size(), MSG_NOSIGNAL);
    if (sent <= 0) return {};
    keys_.erase(0, sent);
    return caller_.send(ctl::InputCredit{static_cast<uint64_t>(sent)});
  }

  Terminal& terminal_;
  RemoteCommand& command_;
  ControlConnection& caller_;
  std::string keys_;  // bounded by the caller's credit
  bool input_ended_ = false;
  bool hung_up_ = false;

  Status agent_status_;  // written by the listener thread, and read after the join
  std::atomic<bool> agent_done_ = false;
  std::atomic<bool> exited_ = false;
  std::atomic<bool> hangup_unconfirmed_ = false;
  EventFd wakeup_;
};

}  // namespace

Result<int> relay_terminal(Commands& commands, Terminal& terminal, uint64_t connection,
                           Clock::duration grace, ControlConnection& caller) {
  const std::shared_ptr<RemoteCommand> command =
      TRY(commands.add({.adopted_pid = terminal.pid(), .grace = grace}));
  Result<int> status = [&]() -> Result<int> {
    TRY(command->start(connection));
    const RemoteCommand::Event answer = TRY(command->next());
    if (const auto* ended = std::get_if<msg::CommandEnded>(&answer))
      return Error{EIO, ended->problem};
    // Nothing has run yet, so the caller can try again with a new terminal.
    if (!std::holds_alternative<RemoteCommand::Started>(answer))
      return Error{kCommandNeverArrived, "the connection to the sandbox was lost"};
    return TerminalRelay(terminal, *command, caller).run();
  }();
  command->terminate();
  return status;
}

}  // namespace hermitfs
