#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/result.h"
#include "base/unique_fd.h"

namespace hermitfs {

// Takes over what a call such as open() returned.
Result<UniqueFd> own_fd(long returned, std::string_view what);

// Waits when `fd` is non-blocking and full.
Status write_all(int fd, std::string_view data);
Status write_at(int fd, uint64_t offset, std::string_view data);
// Shorter than `size` only at the end of the file.
Result<std::string> read_at(int fd, uint64_t offset, size_t size);
// Reads to the end; EFBIG once that is more than `limit` bytes.
Result<std::string> read_all(int fd, size_t limit);
Result<std::string> read_file(const std::string& path, size_t limit);
// New at each start of the kernel.
Result<std::string> read_boot_id();

// Makes `path` and its parents, as far as they are missing, for this user alone.
Status make_folders(const std::string& path);

// Puts on the disk all that was written to the filesystem that holds `fd`. For many files it is far
// quicker than an fsync of each, and it covers their names too.
Status flush_filesystem(int fd);

void set_nonblocking(int fd);

// To the hard limit, and back for a child that may use select(2). The second is safe after fork().
void raise_open_file_limit();
void restore_open_file_limit();

// A path to the very inode behind `fd`, for calls that have no descriptor form.
std::string proc_path(int fd);

// Wakes a thread that waits in poll().
class EventFd {
 public:
  EventFd();
  int fd() const { return fd_.get(); }
  void ring() const;
  void clear() const;

 private:
  UniqueFd fd_;
};

}  // namespace hermitfs
