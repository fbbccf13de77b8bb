#pragma once

#include <libssh2.h>

#include <functional>
#include <memory>
#include <string>

#include "transport/shell_handshake.h"
#include "transport/ssh_config.h"
#include "wire/channel.h"

namespace hermitfs {

// A logged-in libssh2 session over a ProxyCommand. One thread at a time may use it.
//
// libssh2's writes go to a buffer of ours and always succeed. Otherwise a half-sent packet would
// forbid every call but the one that began it, on all channels.
class SshTransport {
 public:
  // kShellClosed if the proxy or the server hangs up.
  static Result<std::unique_ptr<SshTransport>> connect(const SshConfig& config,
                                                       const Deadline& deadline);
  ~SshTransport();

  // Non-blocking: its calls give LIBSSH2_ERROR_EAGAIN while they wait for the server.
  LIBSSH2_SESSION* session() const { return session_; }
  int read_fd() const { return proxy_->read_fd(); }
  int write_fd() const { return proxy_->write_fd(); }

  // Passes on as much of the buffer as the proxy takes.
  void flush();
  size_t unsent() const { return unsent_.size(); }
  // Grows whenever libssh2 has read something, which may be meant for any channel.
  uint64_t received() const { return received_; }
  bool ended() const { return ended_; }

  // libssh2's message for its latest failure, in printable text.
  std::string error_text() const;
  // For any thread.
  std::string proxy_stderr() { return proxy_->stderr_tail(); }

 private:
  SshTransport() = default;
  Status start(const SshConfig& config, const Deadline& deadline);
  Status complete(const Deadline& deadline, const std::function<int()>& step);
  Status check_host_key(const SshConfig& config) const;

  static ssize_t send(int fd, const void* data, size_t size, int flags, void** self);
  static ssize_t receive(int fd, void* data, size_t size, int flags, void** self);
  static void* reallocate(void* block, size_t size, void** self);
  static void release(void* block, void** self);

  std::unique_ptr<Channel> proxy_;
  LIBSSH2_SESSION* session_ = nullptr;
  std::string unsent_;
  uint64_t received_ = 0;
  size_t allocated_ = 0;
  bool ended_ = false;
};

}  // namespace hermitfs
