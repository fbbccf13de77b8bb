#include "exec_client.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>

#include <array>
#include <atomic>
#include <csignal>
#include <thread>

#include "base/io.h"
#include "console.h"
#include "daemon/signals.h"
#include "exec/commands.h"

namespace hermitfs {
namespace {

// A terminating signal is given this long to reach the command. If it cannot, because the link is
// frozen or our output is stuck, it ends this process instead, and thereby the command.
constexpr auto kSignalTimeout = 900ms;

TerminalSize own_terminal_size() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
    if (winsize size{}; ::ioctl(fd, TIOCGWINSZ, &size) == 0 && size.ws_row > 0)
      return {size.ws_row, size.ws_col};
  return {};
}

// If stdin is our terminal, opens it again as non-blocking. A pager later in the pipeline may take
// a key between our poll and our read, and setting O_NONBLOCK on stdin would affect the pager too.
UniqueFd reopen_keyboard() {
  if (::tcgetsid(STDIN_FILENO) != ::getsid(0)) return {};
  return UniqueFd(::open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC));
}

// Passes every key on as it is typed, if stdin is a terminal and this process is in the foreground.
class RawMode {
 public:
  ~RawMode() { restore(); }

  void enable() {
    termios modes{};
    const pid_t foreground = ::tcgetpgrp(STDIN_FILENO);
    if ((foreground > 0 && foreground != ::getpgrp()) || ::tcgetattr(STDIN_FILENO, &modes) != 0)
      return;
    saved_ = modes;
    ::cfmakeraw(&modes);
    ::tcsetattr(STDIN_FILENO, TCSANOW, &modes);
  }
  void restore() const {
    if (saved_) ::tcsetattr(STDIN_FILENO, TCSANOW, &*saved_);
  }

 private:
  std::optional<termios> saved_;
};

// One thread takes the daemon's messages and writes the output. Another sends input and signals, so
// that neither direction can hold up the other.
class ExecClient final : public ProgressSink {
 public:
  ExecClient(ControlConnection& daemon, SignalQueue signals)
      : daemon_(daemon), signals_(std::move(signals)) {}

  Result<int> run(const CommandSpec& spec) {
    if (spec.terminal) raw_mode_.enable();
    TRY(daemon_.send(ctl::Exec{spec}));
    const std::jthread sender([this](const std::stop_token& stop) { send_until(stop); });
    const auto on_message = [this](const ControlMessage& message) { return handle(message); };
    return daemon_.await_reply<ctl::Exec::Reply>(*this, on_message);
  }

  // Notices come only once the command has ended.
  void notice(const std::string& text) override {
    raw_mode_.restore();
    console_.notice(text);
  }
  void progress(const ProgressUpdate&) override {}

 private:
  Status handle(const ControlMessage& message) {
    if (message.is<ctl::Output>()) {
      TRY(write_output(TRY(decode<ctl::Output>(message.payload))));
    } else if (message.is<ctl::InputCredit>()) {
      input_credit_ += TRY(decode<ctl::InputCredit>(message.payload)).bytes;
      wakeup_.notify();
    } else if (message.is<ctl::SignalDelivered>()) {
      ++signals_delivered_;
    }
    return {};
  }

  Status write_output(const ctl::Output& output) {
    const int fd = output.stream == OutputStream::kStdout ? STDOUT_FILENO : STDERR_FILENO;
    const Status written = write_all(fd, output.data);
    // As in a local pipeline, it is the command that finds its reader gone.
    if (written.code() == EPIPE)
      return (void)daemon_.send(ctl::CloseOutput{output.stream}), Status();
    if (!written) return written.error().within("the command's output");
    return {};
  }

  // A send that fails needs no handling here: the other thread sees the daemon's end too.
  void send_until(const std::stop_token& stop) {
    const std::stop_callback wake(stop, [this] { wakeup_.notify(); });
    while (!stop.stop_requested()) {
      std::array<pollfd, 3> events{
          {{wakeup_.fd(), POLLIN, 0}, {signals_.fd(), POLLIN, 0}, input_event()}};
      ::poll(events.data(), events.size(), awaited_signal_ ? 20 : -1);
      wakeup_.clear();
      if (events[1].revents != 0) send_signal(signals_.take());
      if (events[2].revents != 0 && events[2].events == POLLIN) send_input();
      check_awaited_signal();
    }
  }

  // What to wait for before more input is sent. A send that had to wait would hold up the signals.
  pollfd input_event() const {
    if (!input_open_ || input_credit_ == 0) return {-1, 0, 0};
    if (!poll_fd(daemon_.fd(), POLLOUT)) return {daemon_.fd(), POLLOUT, 0};
    return {input_fd(), POLLIN, 0};
  }

  int input_fd() const { return keyboard_ ? keyboard_.get() : STDIN_FILENO; }

  void send_input() {
    std::array<char, kPieceSize> buffer;
    const ssize_t got =
        ::read(input_fd(), buffer.data(), std::min(kPieceSize, input_credit_.load()));
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) return;
    input_open_ = got > 0;
    std::string data(buffer.data(), input_open_ ? got : 0);
    input_credit_ -= data.size();
    (void)daemon_.send(ctl::Input{std::move(data)});
  }

  void send_signal(int number) {
    if (number == SIGWINCH) return (void)daemon_.send(ctl::Resize{own_terminal_size()});
    if (number == 0 || number == SIGTTIN) return;
    (void)daemon_.send(ctl::Signal{number});
    ++signals_sent_;
    if (number != SIGUSR1 && number != SIGUSR2 && !awaited_signal_)
      awaited_signal_ = {number, signals_sent_, Clock::now() + kSignalTimeout};
  }

  void check_awaited_signal() {
    if (awaited_signal_ && signals_delivered_ >= awaited_signal_->serial) awaited_signal_.reset();
    if (!awaited_signal_ || Clock::now() < awaited_signal_->deadline) return;
    raw_mode_.restore();
    std::_Exit(128 + awaited_signal_->number);
  }

  struct AwaitedSignal {
    int number;
    uint64_t serial;
    Clock::time_point deadline;
  };

  ControlConnection& daemon_;
  Console console_;
  RawMode raw_mode_;
  EventFd wakeup_;
  std::atomic<size_t> input_credit_ = kFirstInputCredit;
  std::atomic<uint64_t> signals_delivered_ = 0;

  // Used by the sender thread only.
  SignalQueue signals_;
  const UniqueFd keyboard_ = reopen_keyboard();
  bool input_open_ = true;
  uint64_t signals_sent_ = 0;
  std::optional<AwaitedSignal> awaited_signal_;
};

}  // namespace

Result<int> run_exec_client(ControlConnection& daemon, CommandSpec spec, bool terminal) {
  // With SIGTTIN blocked, a job in the background finds its terminal's input at an end, and is not
  // stopped for reading what its command may never ask for.
  ExecClient client(daemon, TRY(SignalQueue::open({SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1,
                                                   SIGUSR2, SIGWINCH, SIGTTIN})));
  if (terminal) spec.terminal = own_terminal_size();
  return client.run(spec);
}

}  // namespace hermitfs
