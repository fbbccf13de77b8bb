#include "backends/local_session.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/socket.h>

#include <array>

#include "base/io.h"
#include "base/unix_socket.h"
#include "transport/cli_output.h"
#include "tree/tree_walk.h"
#include "wire/init_messages.h"

namespace hermitfs {
namespace {

constexpr std::string_view kInitSocketPrefix = "init-";
constexpr int kAgentExitMs = 50;
constexpr int kSandboxExitMs = 5000;

// Says that nothing more will be sent, and waits for the other end to close.
void hang_up(const UniqueFd& socket, int timeout_ms) {
  ::shutdown(socket.get(), SHUT_WR);
  poll_fd(socket.get(), 0, timeout_ms);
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
  // So that two mounts at once start one sandbox.
  const UniqueFd lock =
      TRY(own_fd(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), folder));
  TRY(check_call(TEMP_FAILURE_RETRY(::flock(lock.get(), LOCK_EX)), folder));
  const std::string path = folder + "/" + std::string(kInitSocketPrefix) + key;
  std::unique_ptr<LocalSession> session(new LocalSession(key));
  const Status joined = session->join(path, deadline);
  if (joined.code() == ENOENT || joined.code() == ECONNREFUSED || joined.code() == ECONNRESET)
    TRY(session->start(path, program, deadline));
  else
    TRY(joined);
  return session;
}

Status LocalSession::join(const std::string& path, const Deadline& deadline) {
  socket_ = TRY(connect_to(path));
  return await_greeting(deadline);
}

Status LocalSession::start(const std::string& path, const Program& program,
                           const Deadline& deadline) {
  ::unlink(path.c_str());
  UniqueFd listener = TRY(listen_at(path));
  socket_ = TRY(connect_to(path));
  Pipe errors = TRY(Pipe::open());
  static_assert(kInitListener == 3);
  Process process = TRY(Process::start(program, {-1, -1, errors.write.get(), listener.get()}));
  listener = {};
  const Status greeted = await_greeting(deadline);
  if (greeted) process_.emplace(std::move(process));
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
  for (const std::filesystem::path& path : list_folder(folder)) {
    if (!path.filename().native().starts_with(kInitSocketPrefix)) continue;
    const Result<UniqueFd> socket = connect_to(path);
    if (socket && send_descriptors(socket->get(), kInitEnd) &&
        !poll_fd(socket->get(), 0, kSandboxExitMs))
      return Error{EBUSY, "the sandbox's processes do not end"};
  }
  return {};
}

LocalSession::~LocalSession() {
  if (!socket_) return;
  hang_up(socket_, kSandboxExitMs);
  if (process_ && !process_->wait(0s)) process_->detach();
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

Status LocalSession::keep_for_jobs() const {
  return send_descriptors(socket_.get(), kInitKeepJobs).within("the sandbox has ended");
}

}  // namespace hermitfs
