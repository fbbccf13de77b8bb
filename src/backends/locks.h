#pragma once

// How processes take turns at a sandbox, and see that it is in use. Both rest on flock, which no
// crash can leave behind.

#include <memory>
#include <string>
#include <vector>

#include "backends/registry.h"
#include "base/unique_fd.h"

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

 private:
  MountMark(std::string path, UniqueFd fd) : path_(std::move(path)), fd_(std::move(fd)) {}
  std::string path_;
  UniqueFd fd_;
};

// Where it is mounted, counting a mount whose daemon has died.
Result<std::vector<std::string>> mountpoints_of(const SandboxRecord& record);

}  // namespace hermitfs
