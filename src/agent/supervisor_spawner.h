#pragma once

#include <sys/types.h>

#include "base/result.h"
#include "base/unique_fd.h"

namespace hermitfs {

// The agent's handle on a process that forks supervisors. That process is forked while the agent is
// still small and has one thread. So a supervisor starts quickly, needs no exec, and keeps no copy
// of the agent's memory.
class SupervisorSpawner {
 public:
  // `umask` is for the commands.
  explicit SupervisorSpawner(mode_t umask) : umask_(umask) { (void)start(); }
  SupervisorSpawner(const SupervisorSpawner&) = delete;
  SupervisorSpawner& operator=(const SupervisorSpawner&) = delete;
  ~SupervisorSpawner() { stop(); }

  // Returns a connection to a new supervisor. The arguments are for SupervisorDescriptors. The
  // second, or both, may be -1.
  Result<UniqueFd> spawn(int folder, int listener);

 private:
  Status start();
  void stop();

  const mode_t umask_;
  pid_t pid_ = 0;
  UniqueFd socket_;
};

}  // namespace hermitfs
