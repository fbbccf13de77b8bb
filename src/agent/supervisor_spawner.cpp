#include "agent/supervisor_spawner.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <vector>

#include "agent/frame_socket.h"
#include "agent/process_title.h"
#include "agent/supervisor.h"
#include "base/io.h"
#include "base/unix_socket.h"

namespace hermitfs {
namespace {

constexpr int kSpawnerSocket = 3;

// An SSH server keeps the session open for as long as any process holds the agent's streams.
void detach_from_agent(int socket) {
  ::setsid();
  set_process_title("hermitfs-supervisor");
  const int null = ::open("/dev/null", O_RDWR);
  for (int fd = 0; fd < kSpawnerSocket; ++fd) ::dup2(null, fd);
  ::dup2(socket, kSpawnerSocket);
  ::closefrom(kSpawnerSocket + 1);
  if (::chdir("/") != 0) ::_exit(1);
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGCHLD}) std::signal(number, SIG_IGN);
}

void report_failed_fork(UniqueFd agent) {
  const msg::CommandEnded ended{.outcome = msg::CommandEnded::Outcome::kFailed,
                                .problem = os_error("no new process in the sandbox").message};
  EventLoop unused;
  FrameSocket socket(unused, nullptr, nullptr);
  socket.open(std::move(agent));
  socket.send(ended);
}

[[noreturn]] void run_spawner() {
  while (Result<ReceivedDescriptors> request = receive_descriptors(kSpawnerSocket)) {
    std::vector<UniqueFd>& passed = request->descriptors;
    passed.resize(3);
    const pid_t child = ::fork();
    if (child < 0) report_failed_fork(std::move(passed[0]));
    if (child != 0) continue;
    ::close(kSpawnerSocket);
    run_supervisor({std::move(passed[0]), std::move(passed[1]), std::move(passed[2])});
    break;
  }
  ::_exit(0);
}

}  // namespace

Status SupervisorSpawner::start() {
  SocketPair ends = TRY(SocketPair::open());
  const pid_t child = ::fork();
  TRY(check_call(child, "no new process in the sandbox"));
  if (child == 0) {
    detach_from_agent(ends.far.get());
    ::umask(umask_);
    run_spawner();
  }
  pid_ = child;
  socket_ = std::move(ends.near);
  // A spawner that someone stopped must not stop the agent too.
  set_nonblocking(socket_.get());
  return {};
}

// The spawner serves what it was asked for before it ends. It is reaped here, since a container's
// first process may not do that.
void SupervisorSpawner::stop() {
  if (!socket_) return;
  socket_ = {};
  ::kill(pid_, SIGCONT);
  TEMP_FAILURE_RETRY(::waitpid(pid_, nullptr, 0));
}

Result<UniqueFd> SupervisorSpawner::spawn(int folder, int listener) {
  if (socket_ && poll_fd(socket_.get(), 0)) stop();
  if (!socket_) TRY(start());
  SocketPair ends = TRY(SocketPair::open());
  std::vector<int> passed{ends.far.get(), folder, listener};
  std::erase(passed, -1);
  TRY(send_descriptors(socket_.get(), 0, passed).within("no supervisor in the sandbox"));
  return std::move(ends.near);
}

}  // namespace hermitfs
