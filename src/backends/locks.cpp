#include "backends/locks.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/vfs.h>

#include <algorithm>
#include <climits>
#include <filesystem>
#include <thread>

#include "base/digest.h"
#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"

namespace hermitfs {
namespace {

constexpr std::string_view kMountMarkPrefix = "mounted-";

bool daemon_has_died(const std::string& mountpoint) {
  struct statfs ignored {};
  return ::statfs(mountpoint.c_str(), &ignored) != 0 && errno == ENOTCONN;
}

}  // namespace

Result<SandboxLock> SandboxLock::take(const std::string& source, const Notify& notify) {
  const std::string path = TRY(state_home("locks")) + "/" + Digest::of(source).hex();
  UniqueFd fd = TRY(own_fd(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600), path));
  const Clock::time_point start = Clock::now();
  const std::string rival = "another hermitfs that is making or removing " + printable(source);
  bool told = false;
  while (::flock(fd.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return os_error(path);
    if (InterruptScope::interrupted()) return Error{EINTR, "interrupted"};
    if (Clock::now() - start > 15min) return Error{ETIMEDOUT, "gave up waiting for " + rival};
    if (Clock::now() - start > 2s && !std::exchange(told, true)) notify("waiting for " + rival);
    std::this_thread::sleep_for(10ms);
  }
  return SandboxLock(std::move(fd));
}

SandboxLock::~SandboxLock() {
  if (fd_) ::flock(fd_.get(), LOCK_UN);
}

Result<MountMark> MountMark::make(const SandboxRecord& record, const std::string& mountpoint) {
  std::string path = TRY(record.state_folder()) + "/" + std::string(kMountMarkPrefix) + "XXXXXX";
  UniqueFd fd = TRY(own_fd(::mkostemp(path.data(), O_CLOEXEC), path));
  MountMark mark(path, std::move(fd));
  TRY(check_call(TEMP_FAILURE_RETRY(::flock(mark.fd_.get(), LOCK_EX)), path));
  TRY(write_all(mark.fd_.get(), mountpoint));
  return mark;
}

MountMark::~MountMark() {
  if (fd_) ::unlink(path_.c_str());
}

Result<std::vector<std::string>> mountpoints_of(const SandboxRecord& record) {
  std::vector<std::string> mountpoints;
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator(TRY(record.state_path()), ignored)) {
    if (!file.path().filename().string().starts_with(kMountMarkPrefix)) continue;
    const UniqueFd mark(::open(file.path().c_str(), O_RDONLY | O_CLOEXEC));
    if (!mark) continue;  // unmounted just now
    const bool held = ::flock(mark.get(), LOCK_SH | LOCK_NB) != 0;
    std::string mountpoint = TRY(read_all(mark.get(), PATH_MAX));
    if ((held || daemon_has_died(mountpoint)) && std::ranges::count(mountpoints, mountpoint) == 0)
      mountpoints.push_back(std::move(mountpoint));
  }
  std::ranges::sort(mountpoints);
  return mountpoints;
}

}  // namespace hermitfs
