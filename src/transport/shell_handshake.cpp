#include "transport/shell_handshake.h"

#include <fmt/format.h>
#include <poll.h>

#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"

namespace hermitfs {
namespace {

constexpr size_t kMostNoise = 1 << 20;
constexpr size_t kLongestQuote = 1000;
constexpr std::string_view kRemarkOpening = "<hermitfs-";
static_assert(kAgentMarker == "\n<hermitfs-agent>\n");

}  // namespace

Status Deadline::wait_for(int fd, short events, Clock::time_point deadline) const {
  pollfd watched{fd, events, 0};
  for (;;) {
    TRY(InterruptScope::check(stop));
    if (Clock::now() > deadline)
      return Error{ETIMEDOUT, fmt::format("the sandbox did not answer within {} s", limit / 1s)};
    if (::poll(&watched, 1, 50) > 0) return {};
  }
}

ShellHandshake::ShellHandshake(Channel& channel, Deadline patience)
    : channel_(channel), patience_(std::move(patience)) {
  set_nonblocking(channel.read_fd());
  set_nonblocking(channel.write_fd());
}

// The braces make the shell read all of it before it runs any.
Status ShellHandshake::send_script(std::string_view script) {
  return send(fmt::format("{{ {}\n{}\nexit; }}\n", kDefineSay, script));
}

Status ShellHandshake::send(std::string_view bytes) {
  while (!bytes.empty()) {
    TRY(patience_.wait_for(channel_.write_fd(), POLLOUT, Clock::now() + patience_.limit));
    const ssize_t sent = ::write(channel_.write_fd(), bytes.data(), bytes.size());
    if (sent < 0 && errno != EAGAIN && errno != EINTR) return ended();
    bytes.remove_prefix(std::max<ssize_t>(sent, 0));
  }
  return {};
}

Result<Remark> ShellHandshake::next_remark() {
  const Clock::time_point deadline = Clock::now() + patience_.limit;
  for (;;) {
    std::string line = TRY(read_line(deadline));
    if (line.starts_with(kRemarkOpening) && line.ends_with('>')) {
      line.pop_back();
      const std::string text = line.substr(kRemarkOpening.size(), kLongestQuote);
      const size_t space = text.find(' ');
      return Remark{text.substr(0, space), space == text.npos ? "" : text.substr(space + 1)};
    }
    if (!line.empty()) last_noise_ = printable(line.substr(0, kLongestQuote));
  }
}

Result<Remark> ShellHandshake::await(std::string_view verb) {
  for (;;)
    if (Remark remark = TRY(next_remark()); remark.verb == verb) return remark;
}

// A byte at a time, since what follows a remark may belong to someone else.
Result<std::string> ShellHandshake::read_line(Clock::time_point deadline) {
  std::string line;
  for (char byte = 0;;) {
    const ssize_t got = ::read(channel_.read_fd(), &byte, 1);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) {
      TRY(patience_.wait_for(channel_.read_fd(), POLLIN, deadline));
      continue;
    }
    if (got <= 0) return ended();
    if (++heard_ > kMostNoise)
      return Error{EPROTO, "the sandbox's shell printed over 1 MiB unasked; quiet its profile"};
    if (byte == '\n') return line;
    if (byte != '\r') line += byte;  // a terminal adds those
  }
}

Error ShellHandshake::ended() {
  std::string words = channel_.stderr_tail();
  if (words.empty()) words = last_noise_;
  return {kCarrierEnded, words.empty() ? "the connection closed without a word" : words};
}

Status run_remote_script(Channel& shell, std::string_view script, const Deadline& patience) {
  ShellHandshake handshake(shell, patience);
  TRY(handshake.send_script(fmt::format("(\n{}\n) </dev/null 2>&1; say \"status $?\"", script)));
  if (TRY(handshake.await("status")).detail == "0") return {};
  return Error{EIO, handshake.last_noise()};
}

}  // namespace hermitfs
