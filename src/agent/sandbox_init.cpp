#include "agent/sandbox_init.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <map>

#include "agent/command_record.h"
#include "agent/process_title.h"
#include "base/io.h"
#include "base/process.h"
#include "base/unix_socket.h"
#include "wire/event_loop.h"
#include "wire/init_messages.h"

namespace hermitfs {
namespace {

constexpr auto kJobCheckPeriod = 500ms;

class SandboxInit {
 public:
  SandboxInit(std::string agent, std::string state_folder)
      : agent_(std::move(agent)), state_folder_(std::move(state_folder)) {}

  Status run() {
    children_ = TRY(open_signal_fd({SIGCHLD}));
    loop_.watch(children_.get(), POLLIN, [this] { reap(); });
    add_host(UniqueFd(kInitFirstHost));
    loop_.run();
    // Exiting would kill them too, but only after the host's connections had closed.
    listener_ = {};
    ::kill(-1, SIGKILL);
    while (::wait(nullptr) > 0) continue;
    return {};
  }

 private:
  void add_host(UniqueFd socket) {
    if (!socket) return;
    const int fd = socket.get();
    set_nonblocking(fd);
    (void)send_descriptors(fd, kInitGreeting);
    hosts_[fd] = std::move(socket);
    loop_.watch(fd, POLLIN, [this, fd] { serve(fd); });
  }

  void serve(int host) {
    Result<ReceivedDescriptors> request = receive_descriptors(host);
    if (request.code() == EAGAIN) return;
    if (!request) {
      loop_.unwatch(host);
      if (hosts_.size() == 1 && !keeps_a_job()) return loop_.stop();
      hosts_.erase(host);
    } else if (request->byte == kInitStartAgent && request->descriptors.size() == 1) {
      start_agent(std::move(request->descriptors.front()));
    } else if (request->byte == kInitKeepJobs && request->descriptors.size() == 1) {
      keep_jobs(std::move(request->descriptors.front()));
    } else if (request->byte == kInitEnd) {
      loop_.stop();
    }
  }

  void keep_jobs(UniqueFd listener) {
    if (listener_) return;
    listener_ = std::move(listener);
    loop_.watch(listener_.get(), POLLIN, [this] {
      add_host(UniqueFd(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)));
    });
    check_jobs();
  }

  // After a failure the socket closes, which the host reports.
  void start_agent(UniqueFd socket) {
    const int fd = socket.get();
    Result<Process> agent = Process::start({.argv = {agent_, state_folder_}}, {fd, fd, -1});
    if (!agent) return;
    const pid_t pid = agent->detach();
    agents_[pid] = std::move(socket);
    loop_.watch(fd, 0, [this, fd, pid] {
      if (!poll_fd(fd, 0)) return;
      loop_.unwatch(fd);
      ::kill(pid, SIGKILL);
    });
  }

  void reap() {
    while (take_signal(children_.get()) != 0) continue;
    for (pid_t pid = 0; (pid = ::waitpid(-1, nullptr, WNOHANG)) > 0;)
      if (const auto agent = agents_.extract(pid)) loop_.unwatch(agent.mapped().get());
  }

  // The sandbox can forge a job's record, so only the host's word lets it outlast its mounts.
  bool keeps_a_job() const {
    return listener_ &&
           std::ranges::any_of(
               CommandRecord::list(command_records_folder(state_folder_), kJobRecordPrefix),
               &CommandRecord::is_supervised);
  }

  void check_jobs() {
    if (hosts_.empty() && !keeps_a_job()) return loop_.stop();
    loop_.after(kJobCheckPeriod, [this] { check_jobs(); });
  }

  const std::string agent_;
  const std::string state_folder_;
  EventLoop loop_;
  UniqueFd children_;
  std::map<int, UniqueFd> hosts_;
  std::map<pid_t, UniqueFd> agents_;  // with a copy of each one's socket
  UniqueFd listener_;                 // once the host has started a job
};

}  // namespace

int run_sandbox_init(std::string agent, std::string state_folder) {
  // Anywhere else, it would kill all of the user's processes at its end.
  if (::getpid() != 1) return 2;
  // A namespace's first process takes no signals from the others. With this, they cannot trace it
  // or reach its descriptors either.
  ::prctl(PR_SET_DUMPABLE, 0);
  set_process_title("hermitfs-init");
  std::signal(SIGCHLD, SIG_DFL);
  return SandboxInit(std::move(agent), std::move(state_folder)).run() ? 0 : 1;
}

}  // namespace hermitfs
