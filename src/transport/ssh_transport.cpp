#include "transport/ssh_transport.h"

#include <fmt/format.h>
#include <malloc.h>
#include <poll.h>
#include <sys/socket.h>

#include <fstream>

#include "base/io.h"
#include "base/text.h"
#include "transport/process_channel.h"

namespace hermitfs {
namespace {

// libssh2 queues every packet that nobody asks for, so a hostile server could fill our memory.
constexpr size_t kSshMemoryLimit = 64 << 20;

SshTransport& transport_of(void** self) { return *static_cast<SshTransport*>(*self); }

}  // namespace

Result<std::unique_ptr<SshTransport>> SshTransport::connect(const SshConfig& config,
                                                            const Deadline& deadline) {
  static const int kInitialised = ::libssh2_init(0);
  if (kInitialised != 0) return Error{EIO, "libssh2 cannot start"};
  std::unique_ptr<SshTransport> transport(new SshTransport);
  TRY(transport->start(config, deadline));
  return transport;
}

SshTransport::~SshTransport() {
  ended_ = true;  // so that libssh2 waits for no reply while it frees the channels
  if (session_ != nullptr) ::libssh2_session_free(session_);
}

Status SshTransport::start(const SshConfig& config, const Deadline& deadline) {
  proxy_ = TRY(open_process_channel(
      {.argv = {"/bin/sh", "-c", "exec " + config.proxy_command}, .folder = "/"}));
  set_nonblocking(read_fd());
  set_nonblocking(write_fd());
  const auto allocate = [](size_t size, void** self) { return reallocate(nullptr, size, self); };
  session_ = ::libssh2_session_init_ex(allocate, release, reallocate, this);
  if (session_ == nullptr) return os_error("libssh2", ENOMEM);
  ::libssh2_session_set_blocking(session_, 0);
  ::libssh2_session_callback_set(session_, LIBSSH2_CALLBACK_SEND, reinterpret_cast<void*>(send));
  ::libssh2_session_callback_set(session_, LIBSSH2_CALLBACK_RECV, reinterpret_cast<void*>(receive));
  // No keepalives are set up. russh answers even those that want no reply, and libssh2 would keep
  // each answer for good. The Link's own pings keep the connection in use, and notice a dead peer.

  TRY(complete(deadline, [&] { return ::libssh2_session_handshake(session_, read_fd()); }));
  if (config.checks_host_key) TRY(check_host_key(config));
  // Asking for the list of methods is how libssh2 tries `none`.
  TRY(complete(deadline, [&] {
    const char* methods = ::libssh2_userauth_list(session_, config.user.data(), config.user.size());
    if (methods != nullptr || ::libssh2_userauth_authenticated(session_) != 0) return 0;
    return ::libssh2_session_last_errno(session_);
  }));
  if (::libssh2_userauth_authenticated(session_) != 0) return {};
  return Error{EACCES, "the sandbox's SSH server wants a login, and hermitfs has none to give"};
}

Status SshTransport::complete(const Deadline& deadline, const std::function<int()>& step) {
  const Clock::time_point until = Clock::now() + deadline.limit;
  for (;;) {
    const uint64_t received_before = received_;
    const int outcome = step();
    flush();
    if (outcome == 0) return {};
    if (outcome != LIBSSH2_ERROR_EAGAIN || ended_) {
      const std::string errors = proxy_stderr();
      return Error{kShellClosed, errors.empty() ? error_text() : errors};
    }
    if (!unsent_.empty())
      TRY(deadline.wait_for(write_fd(), POLLOUT, until));
    else if (received_ == received_before)
      TRY(deadline.wait_for(read_fd(), POLLIN, until));
  }
}

Status SshTransport::check_host_key(const SshConfig& config) const {
  const std::unique_ptr<LIBSSH2_KNOWNHOSTS, decltype(&::libssh2_knownhost_free)> known(
      ::libssh2_knownhost_init(session_), ::libssh2_knownhost_free);
  size_t size = 0;
  const char* key = ::libssh2_session_hostkey(session_, &size, nullptr);
  if (!known || key == nullptr) return Error{EPROTO, "the sandbox showed no host key"};
  // Line by line, since libssh2 gives up on a file at the first line that it does not understand.
  for (const std::string& path : config.known_hosts_files) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.ends_with('\r')) line.pop_back();
      ::libssh2_knownhost_readline(known.get(), line.c_str(), line.size(),
                                   LIBSSH2_KNOWNHOST_FILE_OPENSSH);
    }
  }
  const int verdict = ::libssh2_knownhost_checkp(
      known.get(), config.known_as.c_str(), config.port, key, size,
      LIBSSH2_KNOWNHOST_TYPE_PLAIN | LIBSSH2_KNOWNHOST_KEYENC_RAW, nullptr);
  if (verdict == LIBSSH2_KNOWNHOST_CHECK_MATCH) return {};
  return Error{
      EACCES,
      fmt::format("the host key of {} {}, and its SSH configuration asks for a check; put "
                  "the right key into {}",
                  printable(config.known_as),
                  verdict == LIBSSH2_KNOWNHOST_CHECK_MISMATCH ? "has changed" : "is unknown",
                  config.known_hosts_files.empty() ? "known_hosts"
                                                   : printable(config.known_hosts_files.front()))};
}

void SshTransport::flush() {
  if (unsent_.empty()) return;
  const ssize_t sent = ::send(write_fd(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (sent >= 0)
    unsent_.erase(0, sent);
  else if (errno != EAGAIN && errno != EINTR)
    ended_ = true;
}

std::string SshTransport::error_text() const {
  char* message = nullptr;
  ::libssh2_session_last_error(session_, &message, nullptr, 0);
  return ended_ ? "the proxy closed the connection" : printable(message);
}

ssize_t SshTransport::send(int /*fd*/, const void* data, size_t size, int /*flags*/, void** self) {
  SshTransport& transport = transport_of(self);
  if (transport.unsent_.size() > kSshMemoryLimit) transport.ended_ = true;
  if (transport.ended_) return -EPIPE;
  transport.unsent_.append(static_cast<const char*>(data), size);
  return static_cast<ssize_t>(size);
}

ssize_t SshTransport::receive(int fd, void* data, size_t size, int /*flags*/, void** self) {
  SshTransport& transport = transport_of(self);
  const ssize_t got = transport.ended_ ? 0 : TEMP_FAILURE_RETRY(::recv(fd, data, size, 0));
  if (got < 0 && errno == EAGAIN) return -EAGAIN;
  if (got <= 0) {
    transport.ended_ = true;
    return -ECONNRESET;
  }
  transport.received_ += got;
  return got;
}

void* SshTransport::reallocate(void* block, size_t size, void** self) {
  size_t& allocated = transport_of(self).allocated_;
  const size_t others = allocated - ::malloc_usable_size(block);
  if (others + size > kSshMemoryLimit) return nullptr;
  void* resized = std::realloc(block, std::max<size_t>(size, 1));
  if (resized != nullptr) allocated = others + ::malloc_usable_size(resized);
  return resized;
}

void SshTransport::release(void* block, void** self) {
  transport_of(self).allocated_ -= ::malloc_usable_size(block);
  std::free(block);
}

}  // namespace hermitfs
