#include "base/io.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <array>
#include <chrono>
#include <filesystem>
#include <optional>
#include <thread>

#include "base/text.h"

namespace hermitfs {
namespace {
std::optional<rlimit> inherited_file_limit;
}

Result<UniqueFd> own_fd(long returned, std::string_view what) {
  if (returned < 0) return os_error(what);
  return UniqueFd(static_cast<int>(returned));
}

Status write_all(int fd, std::string_view data) {
  while (!data.empty()) {
    const ssize_t written = ::write(fd, data.data(), data.size());
    if (written >= 0) {
      data.remove_prefix(written);
    } else if (errno == EAGAIN) {
      poll_fd(fd, POLLOUT, -1);
    } else if (errno != EINTR) {
      return os_error("write");
    }
  }
  return {};
}

Status write_at(int fd, uint64_t offset, std::string_view data) {
  while (!data.empty()) {
    const ssize_t written =
        TEMP_FAILURE_RETRY(::pwrite(fd, data.data(), data.size(), static_cast<off_t>(offset)));
    if (written < 0) return os_error("write");
    data.remove_prefix(written);
    offset += written;
  }
  return {};
}

Result<std::string> read_at(int fd, uint64_t offset, size_t size) {
  std::string data(size, '\0');
  size_t have = 0;
  while (have < size) {
    const ssize_t got = TEMP_FAILURE_RETRY(
        ::pread(fd, data.data() + have, size - have, static_cast<off_t>(offset + have)));
    if (got < 0) return os_error("read");
    if (got == 0) break;
    have += got;
  }
  data.resize(have);
  return data;
}

Result<std::string> read_all(int fd, size_t limit) {
  std::string data;
  std::array<char, 16384> buffer;
  for (;;) {
    const ssize_t got = TEMP_FAILURE_RETRY(::read(fd, buffer.data(), buffer.size()));
    if (got < 0) return os_error("read");
    if (got == 0) return data;
    data.append(buffer.data(), got);
    if (data.size() > limit) return Error{EFBIG, "over " + std::to_string(limit) + " bytes"};
  }
}

Result<std::string> read_file(const std::string& path, size_t limit) {
  const UniqueFd fd = TRY(own_fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC), path));
  return read_all(fd.get(), limit).within(path);
}

Result<std::string> read_boot_id() { return read_file("/proc/sys/kernel/random/boot_id", 64); }

bool path_exists(const std::string& path) { return ::access(path.c_str(), F_OK) == 0; }

std::string unused_path(const std::string& stem, std::string_view extension) {
  std::string path = std::string(stem).append(extension);
  for (int count = 2; path_exists(path); ++count)
    path = std::string(stem).append("-").append(std::to_string(count)).append(extension);
  return path;
}

ino_t inode_at(const std::string& path) {
  struct stat found {};
  return ::stat(path.c_str(), &found) == 0 ? found.st_ino : 0;
}

Result<UniqueFd> open_locked(const std::string& path, int flags,
                             const std::function<Status()>& while_busy) {
  UniqueFd fd(::open(path.c_str(), flags | O_CLOEXEC, 0600));
  if (!fd) return os_error(printable(path));
  while (TEMP_FAILURE_RETRY(::flock(fd.get(), while_busy ? LOCK_EX | LOCK_NB : LOCK_EX)) != 0) {
    if (errno != EWOULDBLOCK || !while_busy) return os_error(printable(path));
    TRY(while_busy());
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return fd;
}

Result<UniqueFd> memory_file(std::string_view content) {
  UniqueFd file = TRY(own_fd(::memfd_create("hermitfs", MFD_CLOEXEC), "memfd_create"));
  TRY(write_at(file.get(), 0, content));
  return file;
}

Result<UniqueFd> nameless_file(const std::string& folder) {
  std::string path = folder + "/tmp-XXXXXX";
  UniqueFd file = TRY(own_fd(::mkostemp(path.data(), O_CLOEXEC), printable(folder)));
  ::unlink(path.c_str());
  return file;
}

Status make_folders(const std::string& path) {
  std::filesystem::path made;
  for (const auto& name : std::filesystem::path(path)) {
    made /= name;
    if (!path_exists(made) && ::mkdir(made.c_str(), 0700) != 0 && errno != EEXIST)
      return os_error("cannot make " + printable(made.string()));
  }
  return {};
}

Status flush_filesystem(int fd) {
  return check_call(::syncfs(fd), "the disk could not be flushed");
}

void set_nonblocking(int fd) { ::fcntl(fd, F_SETFL, ::fcntl(fd, F_GETFL) | O_NONBLOCK); }

bool poll_fd(int fd, short events, int timeout_ms) {
  pollfd polled{fd, events, 0};
  return ::poll(&polled, 1, timeout_ms) > 0;
}

void raise_open_file_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  inherited_file_limit = limit;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

void restore_open_file_limit() {
  if (inherited_file_limit) ::setrlimit(RLIMIT_NOFILE, &*inherited_file_limit);
}

std::string proc_path(int fd) { return "/proc/self/fd/" + std::to_string(fd); }

EventFd::EventFd() : fd_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

void EventFd::notify() const { ::eventfd_write(fd(), 1); }

void EventFd::clear() const {
  eventfd_t count = 0;
  ::eventfd_read(fd(), &count);
}

}  // namespace hermitfs
