#pragma once

// Talking to a shell in the sandbox. Nothing relies on stderr, exit codes or an end of input
// getting through, and a profile may print what it likes.

#include <stop_token>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "wire/channel.h"

namespace hermitfs {

// What a backend runs in the sandbox. Scripts then go to its stdin, so the login shell, whichever
// it is, never sees a path, and no process list shows one.
inline constexpr const char* kRemoteShell = "exec /bin/sh";

// Defines `say TEXT`, with which a script makes a Remark.
inline constexpr const char* kDefineSay = R"(say() { printf '\n<hermitfs-%s>\n' "$1"; })";

// The carrier ended before the script had its say. The message is its last words, which only the
// backend can explain.
inline constexpr int kCarrierEnded = ECONNABORTED;

struct Deadline {
  std::stop_token stop;
  Clock::duration limit = 60s;  // for each step; an upload goes on for as long as it moves

  // Until poll() reports something. The errors are ETIMEDOUT and EINTR.
  Status wait_for(int fd, short events, Clock::time_point deadline) const;
};

// The first word of what was said, and the rest. kAgentMarker is the verb "agent".
struct Remark {
  std::string verb;
  std::string detail;
};

// Both directions of a channel that no Link has yet.
class ShellHandshake {
 public:
  ShellHandshake(Channel& channel, Deadline patience);

  // To kRemoteShell. What is sent after its first remark is the input of its commands.
  Status send_script(std::string_view script);
  Status send(std::string_view bytes);
  // It reads no byte beyond the remark.
  Result<Remark> next_remark();
  // Skips other remarks.
  Result<Remark> await(std::string_view verb);
  // The last line that was not a remark, in printable text.
  const std::string& last_noise() const { return last_noise_; }

 private:
  Result<std::string> read_line(Clock::time_point deadline);
  Error ended();

  Channel& channel_;
  Deadline patience_;
  size_t heard_ = 0;
  std::string last_noise_;
};

// Runs `script` through kRemoteShell, with no input. If it fails, the error is its last line.
Status run_remote_script(Channel& shell, std::string_view script, const Deadline& patience);

}  // namespace hermitfs
