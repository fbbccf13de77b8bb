#pragma once

// How processes take turns at a sandbox, and see that it is in use. Both rest on flock, which no
// crash can leave behind.

#include <optional>
#include <string>
#include <vector>

#include "backends/backend.h"
#include "base/unique_fd.h"

namespace hermitfs {

enum class MountStage : char { kStarting = 's', kServing = 'm', kEnding = 'e' };

// Serialises provisioning, seeding and removal of one source. A child that inherits fd() keeps the
// lock if we are killed, but not if we let go.
class SandboxLock {
 public:
  // Waits up to 15 minutes, and tells `notify` if it takes a while.
  static Result<SandboxLock> take(const std::string& source, const Notify& notify = {});
  SandboxLock(SandboxLock&&) = default;
  ~SandboxLock();

  int fd() const { return fd_.get(); }

 private:
  explicit SandboxLock(UniqueFd fd) : fd_(std::move(fd)) {}
  UniqueFd fd_;
};

// A locked file which shows that a sandbox is mounted. Make it while holding the SandboxLock, so
// that whoever holds that next is sure to see it.
class MountMarker {
 public:
  static Result<MountMarker> make(const SandboxRecord& record, const std::string& mountpoint);
  MountMarker(MountMarker&&) = default;
  ~MountMarker();

  Status set_stage(MountStage stage) const;

 private:
  MountMarker(std::string path, UniqueFd fd) : path_(std::move(path)), fd_(std::move(fd)) {}
  std::string path_;
  UniqueFd fd_;
};

// Whether a dead mount is at that path. The call may block on a daemon that is starting or being
// killed, but never on the sandbox.
bool daemon_has_died(const std::string& mountpoint);

// Where it is mounted, counting a mount whose daemon has died.
Result<std::vector<std::string>> mountpoints_of(const SandboxRecord& record);

// Waits for the daemons that are shutting down, as they do after a bare `fusermount3 -u` or a
// signal. Call it before refusing anything because the sandbox is in use.
Status await_ending_mounts(const SandboxRecord& record, const Notify& notify,
                           const std::optional<std::string>& only_at = {});

}  // namespace hermitfs
