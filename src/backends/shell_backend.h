#pragma once

#include <atomic>

#include "backends/backend.h"

namespace hermitfs {

// A backend whose sandbox is a folder on a machine that exists already, and is reached through a
// program that runs a shell there.
class ShellBackend : public Backend {
 public:
  using Backend::Backend;

  // There is no machine to make, and the seed makes the folder.
  Status provision(const LockedRecord& /*locked*/, const Notify& /*notify*/) override { return {}; }
  // Only the very folder that was recorded counts, not another at its path.
  Result<MachineState> lookup(const SandboxRecord& record) override;
  Status remove(const LockedRecord& locked) override;

 private:
  // Its stdin and stdout must be those of /bin/sh in the sandbox.
  virtual Result<Program> shell_program(bool may_prompt) const = 0;
  // For a program that ended too early, having printed `output`.
  virtual Error explain_exit(const std::string& output) const = 0;
  // For Deadline::shell_start.
  virtual Clock::duration shell_start_limit() const { return {}; }

  Status explained(Status status) const;
  Result<std::unique_ptr<Channel>> dial(const SandboxRecord& record,
                                        const Attempt& attempt) override;

  std::atomic<bool> shell_starts_late_ = false;
};

}  // namespace hermitfs
