#include "agent/running_command.h"

#include <fcntl.h>
#include <poll.h>
#include <termios.h>

#include <algorithm>
#include <csignal>

namespace hermitfs {
namespace {

constexpr std::array kOutputStreams = {OutputStream::kStdout, OutputStream::kStderr};
// What the command wrote before its exit fits in this, since no pipe holds more by default.
constexpr size_t kMaxPipeSize = 1 << 20;
constexpr auto kEndOfInputInterval = 100ms;
constexpr auto kGroupCheckInterval = 50ms;
constexpr ssize_t kUsualPipeSize = 64 << 10;

// For a stream that carries bulk data, which then moves in whole pieces. Not for every stream,
// since a user's pipes share a quota.
void enlarge_pipe(int fd) { ::fcntl(fd, F_SETPIPE_SZ, 2 * kPieceSize); }

}  // namespace

Result<std::unique_ptr<RunningCommand>> RunningCommand::start(
    EventLoop& loop, const CommandSpec& spec, const CommandProcess::WorkingContext& context,
    Callbacks callbacks) {
  std::unique_ptr<RunningCommand> command(
      new RunningCommand(loop, spec.terminal.has_value(), std::move(callbacks)));
  command->process_ = TRY(CommandProcess::start(spec, context, command->streams_));
  command->watch_outputs();
  if (!spec.has_input) command->add_input({}, nullptr);
  return command;
}

void RunningCommand::add_input(std::string data, std::function<void()> on_taken) {
  if (!streams_.input || input_ended_) return;
  if (data.empty())
    input_ended_ = true;
  else
    input_.push_back({std::move(data), std::move(on_taken)});
  write_input();
}

// Once the command has closed its input no more credit goes back, so the host stops reading.
void RunningCommand::write_input() {
  const int fd = streams_.input.get();
  while (!input_.empty()) {
    const std::string_view rest = std::string_view(input_.front().data).substr(input_offset_);
    const ssize_t written = ::write(fd, rest.data(), rest.size());
    if (written < 0 && errno != EAGAIN) return close_input();
    if (written < 0) break;
    if (written == kUsualPipeSize) enlarge_pipe(fd);
    input_offset_ += written;
    if (input_offset_ < input_.front().data.size()) continue;
    input_offset_ = 0;
    input_.front().on_taken();
    input_.pop_front();
  }

  loop_.unwatch(fd);
  if (input_.empty()) {
    if (input_ended_) terminal_ ? type_eof() : close_input();
    return;
  }
  // A full terminal that nobody has open gives EAGAIN, and a hang-up at every poll.
  if (poll_fd(fd, 0)) return close_input();
  loop_.watch(fd, POLLOUT, [this] { write_input(); });
}

void RunningCommand::close_input() {
  if (streams_.input) loop_.unwatch(streams_.input.get());
  streams_.input = {};
  input_.clear();
}

// A terminal has no lasting end of input. Ctrl-D ends one read, and is lost if the program changes
// the terminal's mode before it reads, as shells do. So it is typed again and again in line mode,
// and once each time that the terminal is found to have left that mode.
void RunningCommand::type_eof() {
  termios modes{};
  if (!streams_.input || ::tcgetattr(streams_.input.get(), &modes) != 0) return;
  const bool raw = (modes.c_lflag & ICANON) == 0;
  if (!raw || !eof_typed_in_raw_mode_)
    eof_typed_in_raw_mode_ = ::write(streams_.input.get(), &modes.c_cc[VEOF], 1) == 1 && raw;
  loop_.after(kEndOfInputInterval, [this] { type_eof(); });
}

void RunningCommand::hold_output(bool held) {
  if (std::exchange(output_held_, held) != held) watch_outputs();
}

void RunningCommand::watch_outputs() {
  for (const OutputStream stream : kOutputStreams) {
    if (!output(stream)) continue;
    loop_.unwatch(output(stream).get());
    if (!output_held_)
      loop_.watch(output(stream).get(), POLLIN, [this, stream] { read_output(stream); });
  }
}

void RunningCommand::read_output(OutputStream stream) {
  std::array<char, kPieceSize> buffer;
  const ssize_t got = ::read(output(stream).get(), buffer.data(), buffer.size());
  // A terminal ends with EIO.
  if (got == 0 || (got < 0 && errno != EAGAIN)) return end_output(stream);
  if (got == kUsualPipeSize) enlarge_pipe(output(stream).get());
  if (got > 0) callbacks_.on_output(stream, {buffer.data(), static_cast<size_t>(got)});
  if (!drain_budget_) return;
  size_t& left = (*drain_budget_)[static_cast<size_t>(stream)];
  left -= std::min<size_t>(left, std::max<ssize_t>(got, 0));
  drain_outputs();
}

// The command has exited, but its children may keep its streams open. From now on a stream counts
// as ended as soon as it is empty.
void RunningCommand::drain_outputs() {
  if (!drain_budget_) drain_budget_ = {kMaxPipeSize, kMaxPipeSize};
  for (const OutputStream stream : kOutputStreams) {
    const int fd = output(stream).get();
    const bool spent = (*drain_budget_)[static_cast<size_t>(stream)] == 0;
    if (output(stream) && (spent || !poll_fd(fd, POLLIN)))
      discard_output(std::move(output(stream)));
  }
  finish_if_done();
}

// Reads and drops what a process in the background still writes, so that it gets no SIGPIPE.
void RunningCommand::discard_output(UniqueFd stream) {
  const int fd = stream.get();
  ++discarded_streams_;
  loop_.watch(fd, POLLIN, [this, fd, owner = std::make_shared<UniqueFd>(std::move(stream))] {
    std::array<char, 16384> dropped;
    const ssize_t got = ::read(fd, dropped.data(), dropped.size());
    if (got > 0 || (got < 0 && errno == EAGAIN)) return;
    loop_.unwatch(fd);
    --discarded_streams_;
    callbacks_.on_change();
  });
}

void RunningCommand::close_output(OutputStream stream) {
  if (stream > OutputStream::kStderr || !output(stream)) return;
  // A terminal hangs up only once both our descriptors of it are closed.
  if (terminal_) close_input();
  end_output(stream);
}

void RunningCommand::end_output(OutputStream stream) {
  loop_.unwatch(output(stream).get());
  output(stream) = {};
  finish_if_done();
}

void RunningCommand::signal(int number) {
  if (process_) process_->signal_group(number);
}

void RunningCommand::resize(TerminalSize size) {
  if (terminal_ && streams_.input) (void)set_terminal_size(streams_.input.get(), size);
}

void RunningCommand::terminate(Clock::duration time_to_clean_up) {
  kill_at_ = Clock::now() + time_to_clean_up;
  signal(SIGTERM);
  // An interactive shell ignores SIGTERM, and passes this one on to its jobs.
  if (terminal_) signal(SIGHUP);
  signal(SIGCONT);
  loop_.after(time_to_clean_up, [this] { signal(SIGKILL); });
}

void RunningCommand::check_for_exit() {
  if (exited_ || !process_->has_exited()) return;
  exited_ = true;
  loop_.after(kOutputGrace, [this] { drain_outputs(); });
  finish_if_done();
}

void RunningCommand::finish_if_done() {
  if (status_ || !exited_ || streams_.outputs[0] || streams_.outputs[1]) return;
  if (kill_at_) {
    // A shell dies of SIGTERM at once, while the server that it started is still cleaning up.
    if (Clock::now() < *kill_at_ && process_->group_lives())
      return loop_.after(kGroupCheckInterval, [this] { finish_if_done(); });
    signal(SIGKILL);
  }
  close_input();
  status_ = std::exchange(process_, nullptr)->release();
  callbacks_.on_change();
}

}  // namespace hermitfs
