#pragma once

// The jobs of a sandbox that is not mounted, for `prune` and `recreate`.

#include <memory>
#include <string>
#include <vector>

#include "backends/backend.h"
#include "exec/commands.h"

namespace hermitfs {

class RunningJobs {
 public:
  // It connects only if this host has started a job there that it has not seen end, and wakes no
  // machine. `reach_with` is for settings_to_reach().
  static Result<std::unique_ptr<RunningJobs>> find(const SandboxRecord& record,
                                                   const Settings& reach_with);
  ~RunningJobs();

  bool empty() const { return jobs_.empty(); }
  // Such as "job 1f00ba42 (make test)".
  std::string describe() const;
  // Returns once all have ended.
  Status end();

 private:
  RunningJobs() = default;

  // Each of these uses those above it.
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Link> link_;
  std::unique_ptr<Commands> commands_;
  std::vector<JobInfo> jobs_;
};

}  // namespace hermitfs
