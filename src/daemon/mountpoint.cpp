#include "daemon/mountpoint.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include <filesystem>

#include "base/mount_table.h"
#include "base/process.h"
#include "base/text.h"
#include "sandbox/locks.h"
#include "sandbox/registry.h"

namespace hermitfs {

Result<std::string> resolve_mountpoint(const std::string& path) {
  Result<Location> location = TRY(MountTable::read()).locate(path);
  if (location.code() == ENOENT)
    return Error{ENOENT,
                 "the mountpoint " + printable(path) + " does not exist; make it with mkdir"};
  if (!location) return location.error().within("the mountpoint");
  // The sandbox could detach such a mount, by removing the folder beneath it.
  if (location->mount && location->mount->mountpoint != location->path)
    return Error{EINVAL, fmt::format("the mountpoint {} is inside the hermitfs mount {}; choose a "
                                     "folder outside it",
                                     printable(path), printable(location->mount->mountpoint))};
  return std::move(location->path);
}

Result<MountpointState> inspect_mountpoint(const std::string& mountpoint) {
  const MountTable table = TRY(MountTable::read());
  if (const MountEntry* mount = table.at(mountpoint)) {
    // An automounter's trigger is there to be mounted on, and looking into it would set it off.
    if (mount->type == "autofs") return MountpointState::kEmpty;
    if (mount->is_hermitfs() && mount->owner == ::getuid() && daemon_has_died(mount->mountpoint))
      return MountpointState::kDead;
    return Error{EBUSY, fmt::format("the mountpoint {} is busy: {} is already mounted there; "
                                    "unmount it or choose another folder",
                                    printable(mount->mountpoint), printable(mount->type))};
  }
  const std::string what = "the mountpoint " + printable(mountpoint);
  struct stat found {};
  TRY(check_call(::stat(mountpoint.c_str(), &found), what));
  if (!S_ISDIR(found.st_mode)) return Error{ENOTDIR, what + " is not a folder"};
  if (::access(mountpoint.c_str(), W_OK) != 0 && errno == EACCES)
    return Error{EACCES, what + " is not writable for this user; choose a folder of your own"};
  std::error_code unreadable;
  return std::filesystem::is_empty(mountpoint, unreadable) || unreadable
             ? MountpointState::kEmpty
             : MountpointState::kHoldsFiles;
}

Status await_signalled_daemon(const std::string& mountpoint, const Notify& notify) {
  const MountTable table = TRY(MountTable::read());
  const MountEntry* mount = table.at(mountpoint);
  if (!mount || !mount->is_hermitfs() || daemon_has_died(mountpoint)) return {};
  for (const SandboxRecord& record : TRY(TRY(Registry::open()).all()))
    TRY(await_ending_mounts(record, notify, mountpoint));
  return {};
}

Status detach_mountpoint(const std::string& mountpoint, Detach how) {
  const Result<ProgramResult> done =
      run_program({.argv = {"fusermount3", how == Detach::kLazily ? "-uz" : "-u", "--", mountpoint},
                   .folder = "/"});
  if (!done) return done.error().within("unmounting needs the fuse3 package");
  if (done->status == 0) return {};
  if (done->err.find("resource busy") != std::string::npos)
    return Error{EBUSY, fmt::format("{} is busy: a process has a file or its current folder there. "
                                    "End that, or use `hermitfs unmount --lazy`",
                                    printable(mountpoint))};
  std::string complaint = printable(done->err.substr(0, done->err.find('\n')));
  if (::access("/etc/mtab", F_OK) != 0)
    complaint += "; as root, run `ln -s ../proc/self/mounts /etc/mtab`";
  return Error{EIO, complaint};
}

}  // namespace hermitfs
