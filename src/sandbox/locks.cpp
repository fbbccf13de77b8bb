#include "sandbox/locks.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/vfs.h>

#include <algorithm>
#include <climits>
#include <filesystem>
#include <set>
#include <thread>

#include "base/digest.h"
#include "base/interrupt.h"
#include "base/io.h"
#include "base/text.h"
#include "base/xdg.h"
#include "tree/tree_walk.h"

namespace hermitfs {
namespace {

constexpr std::string_view kMountMarkerPrefix = "mounted-";

// A daemon takes a moment to notice that its mount is gone. One that has not reached kEnding after
// this long still serves it: through a bind mount, or to processes inside after a lazy unmount.
constexpr auto kTimeToNoticeUnmount = 10s;

struct MarkerState {
  bool held;  // by a daemon that lives
  MountStage stage;
  std::string mountpoint;
};

// A marker's file holds the stage's letter, and then the mountpoint.
Result<std::vector<MarkerState>> markers_of(const SandboxRecord& record) {
  std::vector<MarkerState> markers;
  for (const std::filesystem::path& file : list_folder(TRY(record.state_path()))) {
    if (!file.filename().string().starts_with(kMountMarkerPrefix)) continue;
    const UniqueFd marker(::open(file.c_str(), O_RDONLY | O_CLOEXEC));
    if (!marker) continue;  // unmounted just now
    const bool held = ::flock(marker.get(), LOCK_SH | LOCK_NB) != 0;
    if (const std::string text = TRY(read_all(marker.get(), PATH_MAX)); !text.empty())
      markers.push_back({held, static_cast<MountStage>(text.front()), text.substr(1)});
  }
  return markers;
}

bool answers_as_fuse(const std::string& mountpoint) {
  struct statfs found {};
  return ::statfs(mountpoint.c_str(), &found) == 0 && found.f_type == FUSE_SUPER_MAGIC;
}

}  // namespace

Result<SandboxLock> SandboxLock::take(const std::string& source, const Notify& notify) {
  const std::string path = TRY(state_home("locks")) + "/" + Digest::of(source).hex();
  const std::string rival = "another hermitfs that is making or removing " + printable(source);
  const auto while_busy = [&, start = Clock::now(), told = false]() mutable -> Status {
    TRY(InterruptScope::check());
    if (Clock::now() - start > 15min) return Error{ETIMEDOUT, "gave up waiting for " + rival};
    if (notify && Clock::now() - start > 2s && !std::exchange(told, true))
      notify("waiting for " + rival);
    return {};
  };
  return SandboxLock(TRY(open_locked(path, O_RDWR | O_CREAT, while_busy)));
}

SandboxLock::~SandboxLock() {
  if (fd_) ::flock(fd_.get(), LOCK_UN);
}

Result<MountMarker> MountMarker::make(const SandboxRecord& record, const std::string& mountpoint) {
  std::string path = TRY(record.state_folder()) + "/" + std::string(kMountMarkerPrefix) + "XXXXXX";
  UniqueFd fd = TRY(own_fd(::mkostemp(path.data(), O_CLOEXEC), path));
  MountMarker marker(path, std::move(fd));
  TRY(check_call(TEMP_FAILURE_RETRY(::flock(marker.fd_.get(), LOCK_EX)), path));
  TRY(write_all(marker.fd_.get(), static_cast<char>(MountStage::kStarting) + mountpoint));
  return marker;
}

MountMarker::~MountMarker() {
  if (fd_) ::unlink(path_.c_str());
}

Status MountMarker::set_stage(MountStage stage) const {
  return write_at(fd_.get(), 0, std::string(1, static_cast<char>(stage)));
}

bool daemon_has_died(const std::string& mountpoint) {
  struct statfs ignored {};
  return ::statfs(mountpoint.c_str(), &ignored) != 0 &&
         (errno == ENOTCONN || errno == ECONNABORTED);
}

Result<std::vector<std::string>> mountpoints_of(const SandboxRecord& record) {
  std::set<std::string> mountpoints;
  for (const MarkerState& marker : TRY(markers_of(record)))
    if (marker.held || daemon_has_died(marker.mountpoint)) mountpoints.insert(marker.mountpoint);
  return std::vector(mountpoints.begin(), mountpoints.end());
}

Status await_ending_mounts(const SandboxRecord& record, const Notify& notify,
                           const std::optional<std::string>& only_at) {
  const Clock::time_point start = Clock::now();
  const auto is_ending = [&](const MarkerState& marker) {
    if (!marker.held || (only_at && marker.mountpoint != *only_at)) return false;
    return marker.stage == MountStage::kEnding ||
           (marker.stage == MountStage::kServing && Clock::now() - start < kTimeToNoticeUnmount &&
            !answers_as_fuse(marker.mountpoint));
  };
  for (bool told = false;; std::this_thread::sleep_for(10ms)) {
    const std::vector<MarkerState> markers = TRY(markers_of(record));
    const auto ending = std::ranges::find_if(markers, is_ending);
    if (ending == markers.end()) return {};
    TRY(InterruptScope::check());
    if (Clock::now() - start > 500ms && !std::exchange(told, true))
      notify("waiting for the earlier mount at " + printable(ending->mountpoint) + " to finish");
  }
}

}  // namespace hermitfs
