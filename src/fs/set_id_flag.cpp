// libfuse has a way to ask for this flag only from 3.17, so it is added to the reply to FUSE_INIT.
// A kernel that does not know it ignores it.

#include "fs/set_id_flag.h"

#include <fuse_lowlevel.h>
#include <linux/fuse.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstddef>
#include <utility>

#include "fs/notice_helper.h"

namespace hermitfs {
namespace {

// The thread that reads FUSE_INIT answers it, before it writes anything else.
thread_local bool answers_init = false;

ssize_t read_fuse_request(int fd, void* buffer, size_t size, void* /*user_data*/) {
  const ssize_t got = ::read(fd, buffer, size);
  answers_init = std::cmp_greater_equal(got, sizeof(fuse_in_header)) &&
                 static_cast<const fuse_in_header*>(buffer)->opcode == FUSE_INIT;
  return got;
}

ssize_t write_fuse_reply(int fd, iovec* parts, int count, void* /*user_data*/) {
  if (std::exchange(answers_init, false) && count == 2 &&
      parts[1].iov_len >= offsetof(fuse_init_out, max_background))
    static_cast<fuse_init_out*>(parts[1].iov_base)->flags |= FUSE_HANDLE_KILLPRIV_V2;
  return NoticeHelper::write(fd, {parts, static_cast<size_t>(count)});
}

}  // namespace

Status claim_set_id_handling(fuse_session* session) {
  const fuse_custom_io io{.writev = write_fuse_reply, .read = read_fuse_request};
  const int failed = fuse_session_custom_io(session, &io, fuse_session_fd(session));
  return failed == 0 ? Status() : os_error("libfuse", -failed);
}

}  // namespace hermitfs
