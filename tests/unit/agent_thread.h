#pragma once

#include <sys/socket.h>

#include <array>
#include <csignal>
#include <functional>
#include <thread>

#include "agent/agent.h"
#include "wire/channel.h"

namespace hermitfs {

// A channel to whatever `serve` does with the other end of a socket, on a thread.
class ThreadChannel final : public Channel {
 public:
  explicit ThreadChannel(std::function<void(int socket)> serve) {
    std::signal(SIGPIPE, SIG_IGN);
    std::array<int, 2> ends{};
    ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
    socket_ = UniqueFd(ends[0]);
    thread_ =
        std::jthread([serve = std::move(serve), end = ends[1]] { serve(UniqueFd(end).get()); });
    std::string marker(kAgentMarker.size(), '\0');
    ::recv(socket_.get(), marker.data(), marker.size(), MSG_WAITALL);
  }
  int read_fd() const override { return socket_.get(); }
  int write_fd() const override { return socket_.get(); }

 private:
  std::jthread thread_;  // first, so that it is joined once the socket has closed
  UniqueFd socket_;
};

// A channel to a real agent with these services. The agent sets the whole process's umask.
template <auto... kServices>
std::unique_ptr<Channel> start_agent(const std::string& state_folder) {
  return std::make_unique<ThreadChannel>([state_folder](int socket) {
    Agent agent(socket, socket, state_folder);
    (agent.add(kServices), ...);
    agent.run();
  });
}

// Puts the umask back when it goes.
struct UsualUmask {
  const mode_t before = ::umask(022);
  ~UsualUmask() { ::umask(before); }
};

}  // namespace hermitfs
