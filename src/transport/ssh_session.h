#pragma once

#include <memory>
#include <optional>
#include <string>

#include "exec/terminal.h"
#include "transport/shell_handshake.h"
#include "transport/ssh_config.h"
#include "wire/channel.h"
#include "wire/command_messages.h"

namespace hermitfs {

class SshChannel : public Channel {
 public:
  virtual void resize(TerminalSize size) = 0;
  // Of a command on a terminal, once the channel is at its end. Nothing if it was cut off.
  virtual std::optional<int> exit_status() const = 0;
};

// An SSH connection inside this process, with any number of channels. A thread of its own moves
// each channel's bytes to and from a socket. Any thread may use it, and it lasts as long as it or
// one of its channels is held.
class SshSession {
 public:
  static Result<std::shared_ptr<SshSession>> connect(const SshConfig& config,
                                                     const Deadline& deadline);
  virtual ~SshSession() = default;

  // Runs a shell command, on a terminal of that size if one is given. It returns at once; a channel
  // that the server refuses ends, with the reason as its stderr_tail().
  virtual Result<std::unique_ptr<SshChannel>> open(const std::string& command,
                                                   std::optional<TerminalSize> terminal = {}) = 0;
  // Prepares to run `spec`, whose folder is below `root`, on a PTY channel of its own.
  Result<std::unique_ptr<Terminal>> open_terminal(const std::string& root, const CommandSpec& spec);
};

}  // namespace hermitfs
