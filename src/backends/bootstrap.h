#pragma once

// From a byte stream to a shell in the sandbox, to a running agent. The sandbox needs only sh, and
// coreutils or busybox. Nothing relies on stderr, exit codes or an end of input getting through.

#include <functional>
#include <memory>
#include <stop_token>
#include <string>

#include "base/clock.h"
#include "wire/channel.h"

namespace hermitfs {

// What a backend runs in the sandbox. Scripts then go to its stdin, so the login shell, whichever
// it is, never sees a path, and no process list shows one.
inline constexpr const char* kRemoteShell = "exec /bin/sh";

// The carrier ended before the script said anything. The message is its last words, which only
// the backend can explain.
inline constexpr int kCarrierEnded = ECONNABORTED;

struct Patience {
  std::stop_token stop;
  Clock::duration limit = 60s;  // for each step; an upload goes on for as long as it moves

  // Until poll() reports something. The errors are ETIMEDOUT and EINTR.
  Status wait_for(int fd, short events, Clock::time_point deadline) const;
};

// Starts the agent through `shell`, uploading it first unless the sandbox has one with the right
// SHA-256. Its folder is outside `root`.
Status start_agent(Channel& shell, const std::string& root, const Patience& patience);

// Reads up to kAgentMarker, for an agent that was started directly.
Status await_agent(Channel& channel, const Patience& patience);

// Runs `script`, with no input, and returns the last line that it printed. It fails with that line
// if the script does.
Result<std::string> run_remote_script(Channel& shell, const std::string& script,
                                      const Patience& patience);

}  // namespace hermitfs
