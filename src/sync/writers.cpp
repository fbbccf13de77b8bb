#include "sync/writers.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <set>

#include "base/clock.h"
#include "base/text.h"
#include "sync/content.h"
#include "tree/tree_walk.h"
#include "tree/watcher.h"

namespace hermitfs::sync {
namespace {

using DeviceAndInode = std::pair<dev_t, ino_t>;

// At most one part in this many of a thread's time goes to reading /proc.
constexpr int kProcShare = 4;

// A descriptor's link in /proc has the owner's write bit if it is open for writing.
std::set<DeviceAndInode> files_written_by_processes() {
  std::set<DeviceAndInode> files;
  for (const std::filesystem::path& process : list_folder("/proc")) {
    if (!parse_number(process.filename().native())) continue;
    for (const std::filesystem::path& descriptor : list_folder(process / "fd")) {
      struct stat link {};
      struct statx file {};
      // Without DONT_SYNC, a file on a mount that hangs would hang this too.
      if (::lstat(descriptor.c_str(), &link) == 0 && (link.st_mode & S_IWUSR) != 0 &&
          ::statx(AT_FDCWD, descriptor.c_str(), AT_STATX_DONT_SYNC, STATX_INO, &file) == 0)
        files.emplace(makedev(file.stx_dev_major, file.stx_dev_minor), file.stx_ino);
    }
  }
  return files;
}

bool has_writer_in_proc(int fd) {
  thread_local std::set<DeviceAndInode> files;
  thread_local Clock::time_point stale_at;
  if (const auto start = Clock::now(); start >= stale_at) {
    files = files_written_by_processes();
    stale_at = start + kProcShare * (Clock::now() - start);
  }
  struct stat file {};
  return ::fstat(fd, &file) == 0 && files.contains({file.st_dev, file.st_ino});
}

}  // namespace

// The kernel grants a read lease only on a file that nobody has open for writing. A writer that
// comes meanwhile raises SIGIO, which the process must ignore.
bool has_writer(int fd) {
  if (::fcntl(fd, F_SETLEASE, F_RDLCK) == 0) {
    ::fcntl(fd, F_SETLEASE, F_UNLCK);
    return false;
  }
  // NFS and SMB also say EAGAIN whenever the server has not delegated the file.
  return (errno == EAGAIN && !is_shared_filesystem(fd)) || has_writer_in_proc(fd);
}

bool has_writer(const PinnedTree& tree, const RelPath& path) {
  const Result<UniqueFd> file = open_regular(tree, path);
  return file && has_writer(file->get());
}

}  // namespace hermitfs::sync
