#include "transport/process_channel.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <future>
#include <thread>

#include "base/io.h"
#include "transport/cli_output.h"

namespace hermitfs {
namespace {

constexpr size_t kStderrTailSize = 2000;

class ProcessChannel final : public Channel {
 public:
  ~ProcessChannel() override { closing_.notify(); }

  Status start(const Program& program) {
    std::promise<Status> started;
    std::future<Status> outcome = started.get_future();
    parent_thread_ = std::jthread(&ProcessChannel::run_child, this, program, std::move(started));
    return outcome.get();
  }

  int read_fd() const override { return output_.get(); }
  int write_fd() const override { return input_.get(); }

  // A program may close its stdout a moment before it prints the reason.
  std::string stderr_tail() override {
    stderr_closed_.wait_for(200ms);
    return stderr_.text();
  }

 private:
  // A socket each way: a child that made a shared one non-blocking would surprise its own children.
  Result<Process> launch(const Program& program) {
    SocketPair input = TRY(SocketPair::open());
    SocketPair output = TRY(SocketPair::open());
    Pipe errors = TRY(Pipe::open());
    input_ = std::move(input.near);
    output_ = std::move(output.near);
    errors_ = std::move(errors.read);
    lifeline_ = TRY(Pipe::open());
    auto process = Process::start(program, {input.far.get(), output.far.get(), errors.write.get()});
    // Behind a gateway that drops the end of input, the program would outlive a killed daemon, and
    // hold its lease's lock.
    if (process) lifeline_.signal_on_close(process->pid(), SIGTERM);
    return process;
  }

  void run_child(const Program& program, std::promise<Status> started) {
    Result<Process> process = launch(program);
    started.set_value(process ? Status() : Status(process.error()));
    if (!process) return;
    watch_until_closed(*process);
    closing_.clear();  // shows ThreadSanitizer that the last use of the sockets came first
    // Gives the program a moment to end by itself, before ~Process signals it.
    input_ = {};
    output_ = {};
    process->wait(50ms);
  }

  void watch_until_closed(Process& process) {
    const UniqueFd exited(static_cast<int>(::syscall(SYS_pidfd_open, process.pid(), 0)));
    std::array<pollfd, 3> watched{
        {{closing_.fd(), POLLIN, 0}, {errors_.get(), POLLIN, 0}, {exited.get(), POLLIN, 0}}};
    std::array<char, 4096> buffer;
    while (watched[0].revents == 0) {
      if (::poll(watched.data(), watched.size(), -1) <= 0) continue;
      if (watched[2].revents != 0) {
        watched[2].fd = -1;
        // What it leaves behind may hold its stdout open, as bubblewrap's first process does. One
        // that succeeds may have gone into the background, as setsid does.
        if (process.wait(0s).value_or(0) != 0) ::shutdown(output_.get(), SHUT_RD);
      }
      if (watched[1].revents == 0) continue;
      const ssize_t got = TEMP_FAILURE_RETRY(::read(errors_.get(), buffer.data(), buffer.size()));
      if (got > 0) {
        stderr_.add({buffer.data(), static_cast<size_t>(got)});
      } else {
        watched[1].fd = -1;
        errors_ended_.set_value();
      }
    }
  }

  UniqueFd input_;
  UniqueFd output_;
  UniqueFd errors_;
  Pipe lifeline_;
  StderrTail stderr_;
  std::promise<void> errors_ended_;
  std::shared_future<void> stderr_closed_ = errors_ended_.get_future();
  EventFd closing_;
  std::jthread parent_thread_;  // last, so that it is joined before the rest goes
};

}  // namespace

Result<std::unique_ptr<Channel>> open_process_channel(const Program& program) {
  auto channel = std::make_unique<ProcessChannel>();
  TRY(channel->start(program));
  return channel;
}

void StderrTail::add(std::string_view bytes) {
  const Lock lock(mutex_);
  tail_ += bytes;
  if (tail_.size() > kStderrTailSize) tail_.erase(0, tail_.size() - kStderrTailSize);
}

std::string StderrTail::text() const {
  const Lock lock(mutex_);
  return one_line(tail_);
}

}  // namespace hermitfs
