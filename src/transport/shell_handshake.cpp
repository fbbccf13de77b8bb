#include "transport/shell_handshake.h"

#include <fmt/format.h>
#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <optional>

#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"

namespace hermitfs {
namespace {

constexpr size_t kMaxShellOutput = 1 << 20;
constexpr size_t kMaxQuoteLength = 1000;
constexpr std::string_view kMessagePrefix = "<hermitfs-";
static_assert(kAgentMarker == "\n<hermitfs-agent>\n");

}  // namespace

Status Deadline::wait_for(int fd, short events, Clock::time_point until) const {
  for (;;) {
    TRY(InterruptScope::check(stop));
    if (Clock::now() > until)
      return Error{ETIMEDOUT, fmt::format("the sandbox did not answer within {} s", limit / 1s)};
    if (poll_fd(fd, events, 50)) return {};
  }
}

ShellHandshake::ShellHandshake(Channel& channel, Deadline deadline)
    : channel_(channel), deadline_(std::move(deadline)) {
  set_nonblocking(channel.read_fd());
  set_nonblocking(channel.write_fd());
}

// The braces make the shell read all of it before it runs any.
Status ShellHandshake::send_script(std::string_view script) {
  const bool timed = deadline_.shell_start != Clock::duration();
  TRY(send(fmt::format("{{ {}\n{}{}\nexit; }}\n", kDefineSay, timed ? "say shell\n" : "", script)));
  return timed ? await_shell_start() : Status();
}

// fish, for one, runs nothing before the end of its input. So where a startup file replaces the
// login shell with it, no answer ever comes. Ending the input tells that from a slow login: fish
// then exits at once.
Status ShellHandshake::await_shell_start() {
  std::optional<Clock::time_point> script_read_at;
  const auto overdue = [&] {
    if (int unread = 0;
        !script_read_at && ::ioctl(channel_.write_fd(), SIOCOUTQ, &unread) == 0 && unread == 0)
      script_read_at = Clock::now();
    return script_read_at && Clock::now() - *script_read_at > deadline_.shell_start;
  };
  {
    const InterruptScope scope(overdue);
    const Result<ScriptMessage> greeting = await("shell");
    if (greeting) return {};
    if (greeting.code() != EINTR || !overdue()) return greeting.error();
  }
  ::shutdown(channel_.write_fd(), SHUT_WR);
  deadline_.limit = std::min(deadline_.limit, Deadline().limit);
  const Result<ScriptMessage> late = await("shell");
  if (late) return Error{kShellStartedLate, "the sandbox's shell was slow to start"};
  if (late.code() == EINTR) return late.error();
  return Error{
      ETIMEDOUT,
      fmt::format("the login succeeded, but no shell answered within {} s. A startup file "
                  "in the sandbox, such as ~/.bashrc, probably starts another shell (`exec "
                  "fish`) or waits for input. Let it do that in interactive shells only: "
                  "[[ $- == *i* ]] && exec fish",
                  deadline_.shell_start / 1s)};
}

Status ShellHandshake::send(std::string_view bytes) {
  while (!bytes.empty()) {
    TRY(deadline_.wait_for(channel_.write_fd(), POLLOUT, Clock::now() + deadline_.limit));
    const ssize_t sent = ::write(channel_.write_fd(), bytes.data(), bytes.size());
    if (sent < 0 && errno != EAGAIN && errno != EINTR) return ended();
    bytes.remove_prefix(std::max<ssize_t>(sent, 0));
  }
  return {};
}

Result<ScriptMessage> ShellHandshake::next_message() {
  const Clock::time_point until = Clock::now() + deadline_.limit;
  for (;;) {
    std::string line = TRY(read_line(until));
    if (line.starts_with(kMessagePrefix) && line.ends_with('>')) {
      line.pop_back();
      const std::string text = line.substr(kMessagePrefix.size(), kMaxQuoteLength);
      const size_t space = text.find(' ');
      return ScriptMessage{text.substr(0, space), space == text.npos ? "" : text.substr(space + 1)};
    }
    if (!line.empty()) last_output_ = printable(line.substr(0, kMaxQuoteLength));
  }
}

Result<ScriptMessage> ShellHandshake::await(std::string_view verb) {
  for (;;)
    if (ScriptMessage message = TRY(next_message()); message.verb == verb) return message;
}

// A byte at a time, since what follows a message may belong to someone else.
Result<std::string> ShellHandshake::read_line(Clock::time_point until) {
  std::string line;
  for (char byte = 0;;) {
    const ssize_t got = ::read(channel_.read_fd(), &byte, 1);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) {
      TRY(deadline_.wait_for(channel_.read_fd(), POLLIN, until));
      continue;
    }
    if (got <= 0) return ended();
    if (++bytes_read_ > kMaxShellOutput)
      return Error{EPROTO, "the sandbox's shell printed over 1 MiB unasked; quiet its profile"};
    if (byte == '\n') return line;
    if (byte != '\r') line += byte;  // a terminal adds those
  }
}

Error ShellHandshake::ended() {
  std::string text = channel_.stderr_tail();
  if (text.empty()) text = last_output_;
  return {kShellClosed, text.empty() ? "the connection closed without a word" : text};
}

Status run_remote_script(Channel& shell, std::string_view script, const Deadline& deadline) {
  ShellHandshake handshake(shell, deadline);
  TRY(handshake.send_script(fmt::format("(\n{}\n) </dev/null 2>&1; say \"status $?\"", script)));
  if (TRY(handshake.await("status")).detail == "0") return {};
  return Error{EIO, handshake.last_output()};
}

}  // namespace hermitfs
