#include "backends/local_session.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <vector>

#include "base/crypto.h"
#include "base/io.h"
#include "base/unix_socket.h"
#include "transport/cli_output.h"
#include "tree/tree_walk.h"
#include "wire/init_messages.h"

namespace hermitfs {
namespace {

constexpr const char* kInitSocketPrefix = "init-";
constexpr int kAgentExitMs = 50;
constexpr int kSandboxExitMs = 5000;

// Says that nothing more will be sent, and waits for the other end to close.
void hang_up(const UniqueFd& socket, int timeout_ms) {
  ::shutdown(socket.get(), SHUT_WR);
  poll_fd(socket.get(), 0, timeout_ms);
}

// To each kept sandbox whose key starts with `key`. The sockets of those that have ended are
// removed.
std::vector<UniqueFd> connect_to_kept(const std::string& folder, const std::string& key) {
  std::vector<UniqueFd> sockets;
  for (const std::filesystem::path& path : list_folder(folder)) {
    if (!path.filename().native().starts_with(kInitSocketPrefix + key)) continue;
    Result<UniqueFd> socket = connect_to(path);
    if (socket) sockets.push_back(std::move(*socket));
    if (socket.code() == ECONNREFUSED) ::unlink(path.c_str());
  }
  return sockets;
}

class LocalAgentChannel final : public Channel {
 public:
  explicit LocalAgentChannel(UniqueFd socket) : socket_(std::move(socket)) {}
  // Gives the agent a moment to end by itself, since closing the socket has it killed.
  ~LocalAgentChannel() override { hang_up(socket_, kAgentExitMs); }

  int read_fd() const override { return socket_.get(); }
  int write_fd() const override { return socket_.get(); }

 private:
  UniqueFd socket_;
};

}  // namespace

Result<std::unique_ptr<LocalSession>> LocalSession::open(const std::string& folder,
                                                         const std::string& key,
                                                         const Program& program,
                                                         const Deadline& deadline) {
  std::unique_ptr<LocalSession> session(new LocalSession(folder, key));
  for (UniqueFd& socket : connect_to_kept(folder, key)) {
    const Status joined = session->join(std::move(socket), deadline);
    if (joined) return session;
    if (joined.code() != ECONNRESET) return joined.error();  // else it has ended just now
  }
  TRY(session->start(program, deadline));
  return session;
}

Status LocalSession::join(UniqueFd socket, const Deadline& deadline) {
  socket_ = std::move(socket);
  TRY(await_greeting(deadline));
  const Lock lock(mutex_);
  kept_ = true;
  return {};
}

Status LocalSession::start(const Program& program, const Deadline& deadline) {
  SocketPair ends = TRY(SocketPair::open());
  socket_ = std::move(ends.near);
  Pipe errors = TRY(Pipe::open());
  static_assert(kInitFirstHost == 3);
  Process process = TRY(Process::start(program, {-1, -1, errors.write.get(), ends.far.get()}));
  ends.far = {};
  const Status greeted = await_greeting(deadline);
  if (greeted) {
    process_.emplace(std::move(process));
    return {};
  }
  if (greeted.code() != ECONNRESET) return greeted;

  process.wait(1s);
  set_nonblocking(errors.read.get());
  std::array<char, 2048> text;
  const ssize_t got = ::read(errors.read.get(), text.data(), text.size());
  return Error{kShellClosed, got > 0 ? one_line(std::string(text.data(), got)) : "it said nothing"};
}

Status LocalSession::await_greeting(const Deadline& deadline) const {
  TRY(deadline.wait_for(socket_.get(), POLLIN, Clock::now() + deadline.limit));
  TRY(receive_descriptors(socket_.get()));
  return {};
}

Status LocalSession::end_all(const std::string& folder) {
  for (const UniqueFd& socket : connect_to_kept(folder, ""))
    if (send_descriptors(socket.get(), kInitEnd) && !poll_fd(socket.get(), 0, kSandboxExitMs))
      return Error{EBUSY, "the sandbox's processes do not end"};
  return {};
}

LocalSession::~LocalSession() {
  if (!socket_) return;
  hang_up(socket_, kSandboxExitMs);
  if (process_ && !process_->wait(0s)) process_->detach();
  connect_to_kept(folder_, key_);  // removes the socket, if the sandbox has ended
}

bool LocalSession::serves(const std::string& key) const {
  return key == key_ && !poll_fd(socket_.get(), 0);
}

Result<std::unique_ptr<Channel>> LocalSession::start_agent() const {
  SocketPair ends = TRY(SocketPair::open());
  TRY(send_descriptors(socket_.get(), kInitStartAgent, {ends.far.get()})
          .within("the sandbox has ended"));
  return std::make_unique<LocalAgentChannel>(std::move(ends.near));
}

// Two mounts may each have started a sandbox under one key, hence the random part of the name.
Status LocalSession::keep_for_jobs() {
  const Lock lock(mutex_);
  if (kept_) return {};
  const UniqueFd listener =
      TRY(listen_at(folder_ + "/" + kInitSocketPrefix + key_ + random_hex(4)));
  TRY(send_descriptors(socket_.get(), kInitKeepJobs, {listener.get()})
          .within("the sandbox has ended"));
  kept_ = true;
  return {};
}

}  // namespace hermitfs
