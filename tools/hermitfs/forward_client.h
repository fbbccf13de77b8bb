#pragma once

#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "console.h"
#include "daemon/mount_client.h"
#include "wire/forward_messages.h"

namespace hermitfs {

// From [LOCAL:]PORT. A bad one is a usage error.
Result<std::vector<PortPair>> parse_port_pairs(const std::vector<std::string>& words);

// "localhost:8080 -> sandbox:80"
std::string describe_forward(const PortPair& numbers);

// Has a mount's daemon forward ports for as long as this exists. A thread of its own prints the
// daemon's notices, such as that of a refused connection.
class ForwardClient final : private ProgressSink {
 public:
  // Returns once the daemon listens.
  static Result<std::unique_ptr<ForwardClient>> open(const MountClient& mount,
                                                     const ctl::Forward& request);
  // Waits until the ports are free again.
  ~ForwardClient() override;

  // With the local ports that were chosen.
  const std::vector<PortPair>& ports() const { return ports_; }
  // Readable once the daemon has stopped forwarding, after which outcome() tells why.
  int ended_fd() const { return ended_.fd(); }
  Status outcome();

 private:
  explicit ForwardClient(std::unique_ptr<ControlConnection> daemon) : daemon_(std::move(daemon)) {}

  void notice(const std::string& text) override;
  void progress(const ProgressUpdate&) override {}

  const std::unique_ptr<ControlConnection> daemon_;
  Console console_;
  std::vector<PortPair> ports_;
  Status outcome_;
  EventFd ended_;
  std::thread thread_;
};

// For `exec --forward`: names the addresses on stderr, since stdout is the command's. Null if there
// are no ports.
Result<std::unique_ptr<ForwardClient>> forward_beside_command(const MountClient& mount,
                                                              const std::vector<PortPair>& ports);

}  // namespace hermitfs
