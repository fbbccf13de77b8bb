#pragma once

#include <memory>
#include <vector>

#include "exec/tunnel.h"
#include "wire/control_connection.h"
#include "wire/loopback.h"

namespace hermitfs {

// The daemon's half of `hermitfs forward`: the listeners on the host's loopback. Make it before the
// Link is opened, and close the Link before destroying it.
class Forwards {
 public:
  explicit Forwards(Link& link) : link_(link), tunnel_(link) {}

  // Serves the request until the caller ends it, or the thread is interrupted. If one of its ports
  // cannot be had, none is forwarded.
  Status serve(const ctl::Forward& request, ControlConnection& caller);

  std::vector<std::shared_ptr<ForwardedPort>> ports() const;

 private:
  struct Listener {
    std::vector<UniqueFd> sockets;
    std::shared_ptr<ForwardedPort> port;
  };

  Result<bool> shares_loopback_with_sandbox();
  void accept_until_ended(const std::vector<Listener>& listeners, ControlConnection& caller);
  void accept_one(int socket, const std::shared_ptr<ForwardedPort>& port);

  Link& link_;
  Tunnel tunnel_;
  mutable Mutex mutex_;
  std::vector<std::shared_ptr<ForwardedPort>> ports_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs
