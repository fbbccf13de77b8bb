#include "fs/device_io.h"

#include <fuse_lowlevel.h>
#include <linux/fuse.h>
#include <poll.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstddef>
#include <utility>

#include "base/io.h"
#include "fs/mount.h"
#include "fs/notice_helper.h"

namespace hermitfs {
namespace {

// The thread that reads FUSE_INIT answers it, before it writes anything else.
thread_local bool answers_init = false;
thread_local DueTime serving_since;

ssize_t read_fuse_request(int fd, void* buffer, size_t size, void* data) {
  RequestReaders& readers = static_cast<CallbackData*>(data)->readers;
  readers.await_turn(serving_since, [fd] { return poll_fd(fd, POLLIN); });
  const ssize_t got = ::read(fd, buffer, size);
  const int error = errno;
  const fuse_in_header request = std::cmp_greater_equal(got, sizeof(fuse_in_header))
                                     ? *static_cast<const fuse_in_header*>(buffer)
                                     : fuse_in_header{};
  serving_since = readers.took(static_cast<pid_t>(request.pid));
  answers_init = request.opcode == FUSE_INIT;
  errno = error;
  return got;
}

// libfuse can ask for the flag only from 3.17. A kernel that does not know it ignores it.
ssize_t write_fuse_reply(int fd, iovec* parts, int count, void* /*data*/) {
  if (std::exchange(answers_init, false) && count == 2 &&
      parts[1].iov_len >= offsetof(fuse_init_out, max_background))
    static_cast<fuse_init_out*>(parts[1].iov_base)->flags |= FUSE_HANDLE_KILLPRIV_V2;
  return NoticeHelper::write(fd, {parts, static_cast<size_t>(count)});
}

}  // namespace

Status take_over_device_io(fuse_session* session) {
  const fuse_custom_io io{.writev = write_fuse_reply, .read = read_fuse_request};
  const int failed = fuse_session_custom_io(session, &io, fuse_session_fd(session));
  return failed == 0 ? Status() : os_error("libfuse", -failed);
}

}  // namespace hermitfs
