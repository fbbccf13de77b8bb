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

// Reads and drops what a process in the background still writes, so that it gets no SIGPIPE.
void discard_output(EventLoop& loop, UniqueFd stream) {
  const int fd = stream.get();
  loop.watch(fd, POLLIN, [&loop, fd, owner = std::make_shared<UniqueFd>(std::move(stream))] {
    std::array<char, 16384> dropped;
    const ssize_t got = ::read(fd, dropped.data(), dropped.size());
    if (got == 0 || (got < 0 && errno != EAGAIN)) loop.unwatch(fd);
  });
}

// As in a shell: 127 for a program that is missing, and 126 for one that cannot run.
int status_of_failed_start(const Error& error) {
  if (error.code == ENOENT) return 127;
  return error.code == ENOEXEC ? 126 : kCommandFailed;
}

Result<UniqueFd> open_command_folder(const PinnedTree& tree, const RelPath& folder) {
  // Links are followed: the command could do as much itself.
  const UniqueFd root = TRY(tree.open_fd({}, O_PATH | O_DIRECTORY));
  return own_fd(
      ::openat(root.get(), ("./" + folder.str() + "/.").c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC),
      folder.str());
}

}  // namespace

RunningCommand::RunningCommand(Agent& agent, Watchdog& watchdog, msg::StartCommand request,
                               std::function<void()> on_finished)
    : agent_(agent),
      watchdog_(watchdog),
      id_(request.id),
      spec_(std::move(request.spec)),
      on_finished_(std::move(on_finished)),
      output_credit_(request.output_credit) {}

void RunningCommand::start() {
  if (early_signal_ != 0) return finish(128 + early_signal_);
  // Fenced, since a request that reaches a replaced agent late must run nothing.
  if (const Status spawned = agent_.server().fenced([this] { return spawn(); }); !spawned)
    return finish(status_of_failed_start(spawned.error()), spawned.error().message);
  agent_.loop().watch(process_->exit_fd(), POLLIN, [this] { on_exit(); });
  watch_outputs();
  write_input();
}

Status RunningCommand::spawn() {
  const auto tree = agent_.tree();
  const auto folder = tree ? open_command_folder(**tree, spec_.folder) : tree.error();
  if (!folder) return Error{EIO, "cannot enter the command's folder: " + folder.error().message};
  const std::string below = spec_.folder.is_root() ? "" : "/" + spec_.folder.str();
  const CommandProcess::WorkingContext context{folder->get(), (*tree)->root_path() + below,
                                               agent_.inherited_umask()};
  process_ = TRY(CommandProcess::start(spec_, context, watchdog_, streams_));
  return {};
}

void RunningCommand::schedule(Clock::duration delay, void (RunningCommand::*method)()) {
  agent_.loop().after(delay, [weak = weak_from_this(), method] {
    if (const auto self = weak.lock(); self && self->process_) ((*self).*method)();
  });
}

void RunningCommand::add_input(std::string data) {
  if (data.empty())
    input_ended_ = true;
  else
    input_.push_back(std::move(data));
  write_input();
}

// Once the command has closed its input no more credit goes back, so the host stops reading.
void RunningCommand::write_input() {
  if (!process_ || !streams_.input) return;
  const int fd = streams_.input.get();
  size_t taken = 0;
  while (!input_.empty()) {
    const std::string_view rest = std::string_view(input_.front()).substr(input_offset_);
    const ssize_t written = ::write(fd, rest.data(), rest.size());
    if (written < 0 && errno != EAGAIN) return close_input();
    if (written < 0) break;
    input_offset_ += written;
    if (input_offset_ < input_.front().size()) continue;
    taken += std::exchange(input_offset_, 0);
    input_.pop_front();
  }
  if (taken > 0) agent_.server().emit(msg::InputTaken{id_, taken});

  agent_.loop().unwatch(fd);
  if (input_.empty()) {
    if (input_ended_) spec_.terminal ? type_eof() : close_input();
    return;
  }
  // A full terminal that nobody has open gives EAGAIN, and a hang-up at every poll.
  if (poll_fd(fd, 0)) return close_input();
  agent_.loop().watch(fd, POLLOUT, [this] { write_input(); });
}

void RunningCommand::close_input() {
  if (streams_.input) agent_.loop().unwatch(streams_.input.get());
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
  schedule(kEndOfInputInterval, &RunningCommand::type_eof);
}

void RunningCommand::grant_output(uint64_t credit) {
  output_credit_ += credit;
  if (!process_) return;
  watch_outputs();
  if (drain_budget_) drain_outputs();
}

void RunningCommand::watch_outputs() {
  for (const OutputStream stream : kOutputStreams) {
    if (!output(stream)) continue;
    agent_.loop().unwatch(output(stream).get());
    if (abandoned_ || output_credit_ > kOutputPieceCost)
      agent_.loop().watch(output(stream).get(), POLLIN, [this, stream] { read_output(stream); });
  }
}

void RunningCommand::read_output(OutputStream stream) {
  if (!abandoned_ && output_credit_ <= kOutputPieceCost) return watch_outputs();
  std::array<char, kPieceSize> buffer;
  const size_t room = abandoned_ ? kPieceSize : output_credit_ - kOutputPieceCost;
  const ssize_t got = ::read(output(stream).get(), buffer.data(), std::min(room, buffer.size()));
  // A terminal ends with EIO.
  if (got == 0 || (got < 0 && errno != EAGAIN)) return end_output(stream);
  if (got > 0 && !abandoned_) {
    output_credit_ -= got + kOutputPieceCost;
    agent_.server().emit(msg::CommandOutput{id_, stream, std::string(buffer.data(), got)});
  }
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
    if (!output(stream) || (!spent && poll_fd(fd, POLLIN))) continue;
    agent_.loop().unwatch(fd);
    discard_output(agent_.loop(), std::move(output(stream)));
  }
  finish_if_done();
}

void RunningCommand::close_output(OutputStream stream) {
  if (!process_ || stream > OutputStream::kStderr || !output(stream)) return;
  // A terminal hangs up only once both our descriptors of it are closed.
  if (spec_.terminal) close_input();
  end_output(stream);
}

void RunningCommand::end_output(OutputStream stream) {
  agent_.loop().unwatch(output(stream).get());
  output(stream) = {};
  finish_if_done();
}

void RunningCommand::signal(int number) {
  if (process_)
    process_->signal_group(number);
  else
    early_signal_ = number;
}

void RunningCommand::resize(TerminalSize size) {
  if (!spec_.terminal) return;
  spec_.terminal = size;
  if (streams_.input) (void)set_terminal_size(streams_.input.get(), size);
}

void RunningCommand::abandon() {
  abandoned_ = true;
  signal(SIGTERM);
  if (!process_) return;
  // An interactive shell ignores SIGTERM, and passes this one on to its jobs.
  if (spec_.terminal) signal(SIGHUP);
  signal(SIGCONT);
  watch_outputs();
  schedule(kTimeToCleanUp, &RunningCommand::kill);
}

void RunningCommand::kill() { signal(SIGKILL); }

void RunningCommand::on_exit() {
  if (!poll_fd(process_->exit_fd(), POLLIN)) return;
  agent_.loop().unwatch(process_->exit_fd());
  exited_ = true;
  schedule(kOutputGrace, &RunningCommand::drain_outputs);
  finish_if_done();
}

void RunningCommand::finish_if_done() {
  if (!exited_ || streams_.outputs[0] || streams_.outputs[1]) return;
  if (abandoned_) kill();
  close_input();
  finish(std::exchange(process_, nullptr)->release());
}

void RunningCommand::finish(int status, std::string problem) {
  const msg::CommandEnded ended{id_, static_cast<uint8_t>(status), std::move(problem)};
  agent_.report_changes([self = shared_from_this(), ended] {
    self->agent_.server().emit(ended);
    // Not at once: this may be running inside one of the command's own calls.
    self->agent_.loop().post(self->on_finished_);
  });
}

}  // namespace hermitfs
