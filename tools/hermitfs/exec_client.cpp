#include "exec_client.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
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
// down or our output is stuck, it ends this process instead. The daemon still delivers it, and then
// ends the command.
constexpr auto kSignalTimeout = 900ms;

constexpr char kInterruptKey = '\x03';  // Ctrl-C
constexpr char kDetachKey = '\x1c';     // Ctrl-backslash

bool input_is_dev_null() {
  struct stat input {};
  return ::fstat(STDIN_FILENO, &input) == 0 && S_ISCHR(input.st_mode) &&
         input.st_rdev == makedev(1, 3);
}

// With SIGTTIN blocked, a process in the background finds its terminal's input at an end, and is
// not stopped for reading what its command may never ask for.
Result<SignalQueue> take_over_signals() {
  return SignalQueue::open({SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH, SIGTTIN});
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
  bool enabled() const { return saved_.has_value(); }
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

  Result<int> exec(const ctl::Exec& request) {
    if (request.spec.terminal) raw_mode_.enable();
    TRY(daemon_.send(request));
    return relay();
  }

  Result<int> attach(const JobInfo& job) {
    job_ = job.id;
    input_open_ = job.terminal && job.state == JobInfo::State::kRunning;
    if (input_open_) raw_mode_.enable();
    TRY(daemon_.send(ctl::Attach{job.id}));
    if (raw_mode_.enabled()) {
      remark("attached; Ctrl-\\ leaves the job running");
      TRY(daemon_.send(ctl::Resize{own_terminal_size()}));
    }
    return relay();
  }

  // Notices come only once the command has ended.
  void notice(const std::string& text) override {
    raw_mode_.restore();
    console_.notice(text);
  }
  void progress(const ProgressUpdate&) override {}

 private:
  Result<int> relay() {
    const std::jthread sender([this](const std::stop_token& stop) { send_until(stop); });
    const auto on_message = [this](const ControlMessage& message) { return handle(message); };
    return daemon_.await_reply<int>(*this, on_message);
  }

  // A line on stderr while the command runs, when the terminal may be raw.
  void remark(const std::string& text) {
    const bool raw = raw_mode_.enabled() && ::isatty(STDERR_FILENO) != 0;
    (void)write_all(STDERR_FILENO, fmt::format("{0}hermitfs: {1}{0}\n", raw ? "\r" : "", text));
  }

  // Only a person is told. A program that reads stderr gets the command's bytes and no others.
  void tell_of_connection(bool lost) {
    if (connection_lost_.exchange(lost) == lost || ::isatty(STDERR_FILENO) == 0) return;
    remark(
        lost ? "the connection is lost; waiting for it while the command goes on (Ctrl-C gives up)"
             : "the connection is back");
  }

  [[noreturn]] void leave(int status) {
    raw_mode_.restore();
    if (job_ != 0 && raw_mode_.enabled())
      print_error(fmt::format("left job {} running", format_job_id(job_)));
    std::_Exit(status);
  }

  Status handle(const ControlMessage& message) {
    if (message.is<ctl::Output>()) {
      TRY(write_output(TRY(decode<ctl::Output>(message.payload))));
    } else if (message.is<ctl::InputCredit>()) {
      input_credit_ += TRY(decode<ctl::InputCredit>(message.payload)).bytes;
      wakeup_.notify();
    } else if (message.is<ctl::SignalDelivered>()) {
      ++signals_delivered_;
    } else if (message.is<ctl::ConnectionChanged>()) {
      tell_of_connection(TRY(decode<ctl::ConnectionChanged>(message.payload)).lost);
    } else if (message.is<ctl::OutputMissed>()) {
      const uint64_t bytes = TRY(decode<ctl::OutputMissed>(message.payload)).bytes;
      remark(format_size(bytes) + " of the job's output is no longer kept");
    }
    return {};
  }

  Status write_output(const ctl::Output& output) {
    const int fd = output.stream == OutputStream::kStdout ? STDOUT_FILENO : STDERR_FILENO;
    const Status written = write_all(fd, output.data);
    if (written.code() == EPIPE && job_ != 0) leave(128 + SIGPIPE);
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
    // A job's input stays open for the next `attach`.
    if (job_ != 0 && data.empty()) return;
    const int leaving_key = find_leaving_key(data);
    if (leaving_key >= 0) data.resize(data.find(static_cast<char>(leaving_key)));
    input_credit_ -= data.size();
    if (leaving_key < 0 || !data.empty()) (void)daemon_.send(ctl::Input{std::move(data)});
    if (leaving_key == kDetachKey) leave(0);
    if (leaving_key == kInterruptKey) send_signal(SIGINT);
  }

  // A raw terminal turns no key into a signal, so this looks for the way out. -1 if there is none.
  int find_leaving_key(const std::string& keys) const {
    if (!raw_mode_.enabled()) return -1;
    if (job_ != 0 && keys.find(kDetachKey) != keys.npos) return kDetachKey;
    return connection_lost_ && keys.find(kInterruptKey) != keys.npos ? kInterruptKey : -1;
  }

  void send_signal(int number) {
    if (number == SIGWINCH) return (void)daemon_.send(ctl::Resize{own_terminal_size()});
    if (number == 0 || number == SIGTTIN) return;
    if (job_ != 0) leave(128 + number);
    (void)daemon_.send(ctl::Signal{number});
    ++signals_sent_;
    if (number != SIGUSR1 && number != SIGUSR2 && !awaited_signal_)
      awaited_signal_ = {number, signals_sent_, Clock::now() + kSignalTimeout};
  }

  void check_awaited_signal() {
    if (awaited_signal_ && signals_delivered_ >= awaited_signal_->serial) awaited_signal_.reset();
    if (!awaited_signal_ || Clock::now() < awaited_signal_->deadline) return;
    leave(128 + awaited_signal_->number);
  }

  struct AwaitedSignal {
    int number;
    uint64_t serial;
    Clock::time_point deadline;
  };

  ControlConnection& daemon_;
  Console console_;
  RawMode raw_mode_;
  JobId job_ = 0;  // for `attach`
  EventFd wakeup_;
  std::atomic<bool> connection_lost_ = false;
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

TerminalSize own_terminal_size() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
    if (winsize size{}; ::ioctl(fd, TIOCGWINSZ, &size) == 0 && size.ws_row > 0)
      return {size.ws_row, size.ws_col};
  return {};
}

Result<int> run_exec_client(ControlConnection& daemon, ctl::Exec request, bool terminal) {
  ExecClient client(daemon, TRY(take_over_signals()));
  if (terminal) request.spec.terminal = own_terminal_size();
  request.spec.has_input = terminal || !input_is_dev_null();
  return client.exec(request);
}

Result<int> run_attach_client(ControlConnection& daemon, const JobInfo& job) {
  return ExecClient(daemon, TRY(take_over_signals())).attach(job);
}

}  // namespace hermitfs
