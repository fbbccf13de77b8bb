#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "base/result.h"
#include "base/unique_fd.h"

namespace hermitfs {

// Wraps the result of a call such as open(): the descriptor, or errno as an error about `what`.
Result<UniqueFd> own_fd(long returned, std::string_view what);

// Waits when `fd` is non-blocking and full.
Status write_all(int fd, std::string_view data);
Status write_at(int fd, uint64_t offset, std::string_view data);
// Shorter than `size` only at the end of the file.
Result<std::string> read_at(int fd, uint64_t offset, size_t size);
// Reads to the end; EFBIG once that is more than `limit` bytes.
Result<std::string> read_all(int fd, size_t limit);
Result<std::string> read_file(const std::string& path, size_t limit);
// A random id that changes whenever the machine boots.
Result<std::string> read_boot_id();

// It follows symlinks, and is false for a path that cannot be reached.
bool path_exists(const std::string& path);
// `stem` and `extension`, with "-2", "-3" and so on between them if that path exists.
std::string unused_path(const std::string& stem, std::string_view extension = {});
// 0 if there is nothing at `path`. It follows symlinks.
ino_t inode_at(const std::string& path);
// Opens `path` with `flags`, a new file with mode 0600, and waits for an exclusive flock on it.
// `while_busy`, if given, runs between tries and can end the wait with an error.
Result<UniqueFd> open_locked(const std::string& path, int flags,
                             const std::function<Status()>& while_busy = {});
// A file without a name, to be read from its start.
Result<UniqueFd> memory_file(std::string_view content);
// An empty file without a name, on the disk that holds `folder`.
Result<UniqueFd> nameless_file(const std::string& folder);
// Makes `path` and its parents, as far as they are missing, with mode 0700.
Status make_folders(const std::string& path);

// syncfs(2) on the filesystem that holds `fd`. For many files it is far quicker than an fsync of
// each, and it covers their directory entries too.
Status flush_filesystem(int fd);

void set_nonblocking(int fd);
// Whether poll(2) reports `events`, an error or a hang-up on `fd` within the timeout (-1 for none).
bool poll_fd(int fd, short events, int timeout_ms = 0);

// Raises RLIMIT_NOFILE to its hard limit. A child, which may use select(2), gets the original one
// back with restore_open_file_limit(), which is safe after fork().
void raise_open_file_limit();
void restore_open_file_limit();

// "/proc/self/fd/N": a path to the inode behind `fd`, for calls that have no descriptor form.
std::string proc_path(int fd);

// Wakes a thread that waits in poll().
class EventFd {
 public:
  EventFd();
  int fd() const { return fd_.get(); }
  void notify() const;
  void clear() const;

 private:
  UniqueFd fd_;
};

}  // namespace hermitfs
