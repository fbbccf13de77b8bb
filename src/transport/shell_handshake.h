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

// Defines `say TEXT`, with which a script sends a ScriptMessage.
inline constexpr const char* kDefineSay = R"(say() { printf '\n<hermitfs-%s>\n' "$1"; })";

// The connection to the shell closed before the script answered. The error's message is the last
// output, which only the backend can explain.
inline constexpr int kShellClosed = ECONNABORTED;

// The shell did start, but only after Deadline::shell_start, when its input had been closed.
inline constexpr int kShellStartedLate = ETIME;

struct Deadline {
  std::stop_token stop;
  Clock::duration limit = 60s;  // for each step; an upload goes on for as long as it moves
  // If not zero, how soon the shell must answer once the channel's program has read the script.
  Clock::duration shell_start{};

  // Until poll() reports something. The errors are ETIMEDOUT and EINTR.
  Status wait_for(int fd, short events, Clock::time_point until) const;
};

// The first word of a script's `say`, and the rest. kAgentMarker is the verb "agent".
struct ScriptMessage {
  std::string verb;
  std::string detail;
};

// Sends scripts and reads their messages, on a channel that no Link has yet.
class ShellHandshake {
 public:
  ShellHandshake(Channel& channel, Deadline deadline);

  // To kRemoteShell. What is sent after its first message is the input of its commands.
  Status send_script(std::string_view script);
  Status send(std::string_view bytes);
  // It reads no byte beyond the message.
  Result<ScriptMessage> next_message();
  // Skips other messages.
  Result<ScriptMessage> await(std::string_view verb);
  // The last line that was not a message, in printable text.
  const std::string& last_output() const { return last_output_; }

 private:
  Status await_shell_start();
  Result<std::string> read_line(Clock::time_point until);
  Error ended();

  Channel& channel_;
  Deadline deadline_;
  size_t bytes_read_ = 0;
  std::string last_output_;
};

// Runs `script` through kRemoteShell, with no input. If it fails, the error is its last line.
Status run_remote_script(Channel& shell, std::string_view script, const Deadline& deadline);

}  // namespace hermitfs
