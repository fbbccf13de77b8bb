#pragma once

// How processes take turns at a sandbox, and see that it is in use. Both rest on flock, which no
// crash can leave behind.

#include <optional>
#include <string>
#include <vector>

#include "base/unique_fd.h"
#include "sandbox/registry.h"

namespace hermitfs {

// Serialises provisioning, seeding and removal of one source. A child that inherits fd() keeps the
// lock if we are killed, but not if we let go.
class SandboxLock {
 public:
  // Waits up to 15 minutes, and tells `notify` if it takes a while.
  static Result<SandboxLock> take(const std::string& source, const Notify& notify);
  SandboxLock(SandboxLock&&) = default;
  ~SandboxLock();

  int fd() const { return fd_.get(); }

 private:
  explicit SandboxLock(UniqueFd fd) : fd_(std::move(fd)) {}
  UniqueFd fd_;
};

// Says that a sandbox is mounted. Make it while holding the SandboxLock, so that whoever holds that
// next is sure to see it.
class MountMark {
 public:
  static Result<MountMark> make(const SandboxRecord& record, const std::string& mountpoint);
  MountMark(MountMark&&) = default;
  ~MountMark();

  Status set_stage(MountStage stage) const;

 private:
  MountMark(std::string path, UniqueFd fd) : path_(std::move(path)), fd_(std::move(fd)) {}
  std::string path_;
  UniqueFd fd_;
};

// It waits for a daemon that is starting or being killed, but never for the sandbox.
bool daemon_has_died(const std::string& mountpoint);

// Where it is mounted, counting a mount whose daemon has died.
Result<std::vector<std::string>> mountpoints_of(const SandboxRecord& record);

// Waits for the daemons that only have their last work left, as after a bare `fusermount3 -u` or a
// signal. Call it before refusing anything because the sandbox is in use.
Status await_ending_mounts(const SandboxRecord& record, const Notify& notify,
                           const std::optional<std::string>& only_at = {});

}  // namespace hermitfs
