#include "fs/notice_helper.h"

#include <fcntl.h>
#include <linux/fuse.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include "base/io.h"

namespace hermitfs {
namespace {

constexpr int kHelpersDevice = 3;
constexpr size_t kMaxNoticeSize = 8192;
// The kernel refuses a read that has no room for its largest request.
constexpr size_t kRoomForAnyRequest = 16 << 20;

thread_local NoticeHelper* threads_notice_helper = nullptr;

// A notice about attributes alone takes no lock.
bool may_be_held_up(std::span<const iovec> parts) {
  return static_cast<const fuse_out_header*>(parts[0].iov_base)->error != FUSE_NOTIFY_INVAL_INODE ||
         static_cast<const fuse_notify_inval_inode_out*>(parts[1].iov_base)->off >= 0;
}

// The daemon's death fails the calls that it had read. Others may take the lock ahead of the
// notice, so they are failed here, until the notice is through and this process ends.
void fail_calls_after_the_daemon() {
  while (!poll_fd(STDIN_FILENO, POLLRDHUP, -1)) continue;
  std::this_thread::sleep_for(50ms);  // as a rule no notice is waiting, and the process ends now
  std::vector<char> request(kRoomForAnyRequest);
  while (::read(kHelpersDevice, request.data(), request.size()) > 0 || errno == ENOENT) {
    fuse_in_header call{};
    std::memcpy(&call, request.data(), sizeof call);
    const fuse_out_header reply{.len = sizeof reply, .error = -ENOTCONN, .unique = call.unique};
    (void)write_all(kHelpersDevice, {reinterpret_cast<const char*>(&reply), sizeof reply});
  }
}

}  // namespace

NoticeHelper::NoticeHelper() { threads_notice_helper = this; }

NoticeHelper::~NoticeHelper() { threads_notice_helper = nullptr; }

ssize_t NoticeHelper::write(int device, std::span<iovec> parts) {
  if (NoticeHelper* helper = threads_notice_helper; helper != nullptr && may_be_held_up(parts)) {
    if (const Result<ssize_t> written = helper->pass_on(device, parts)) {
      if (*written >= 0) return *written;
      errno = static_cast<int>(-*written);
      return -1;
    }
    // A notice must not be lost with the helper. The next one starts another.
    helper->process_.reset();
  }
  return ::writev(device, parts.data(), static_cast<int>(parts.size()));
}

// The helper gets a clone of the device. With a duplicate, the calls that the daemon has read would
// outlive it.
Status NoticeHelper::start(int device) {
  const UniqueFd clone = TRY(own_fd(::open("/dev/fuse", O_RDWR | O_CLOEXEC), "/dev/fuse"));
  TRY(check_call(::ioctl(clone.get(), FUSE_DEV_IOC_CLONE, &device), "/dev/fuse"));
  std::array<int, 2> ends{};
  TRY(check_call(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "socket"));
  socket_ = UniqueFd(ends[0]);
  const UniqueFd theirs(ends[1]);
  const Program program{.argv = {"/proc/self/exe", std::string(kNoticeHelperFlag)}, .folder = "/"};
  process_.emplace(TRY(Process::start(program, {theirs.get(), -1, -1, clone.get()})));
  return {};
}

Result<ssize_t> NoticeHelper::pass_on(int device, std::span<iovec> parts) {
  if (!process_) TRY(start(device));
  msghdr packet{};
  packet.msg_iov = parts.data();
  packet.msg_iovlen = parts.size();
  ssize_t written = 0;
  if (TEMP_FAILURE_RETRY(::sendmsg(socket_.get(), &packet, MSG_NOSIGNAL)) < 0 ||
      TEMP_FAILURE_RETRY(::recv(socket_.get(), &written, sizeof written, 0)) != sizeof written)
    return Error{EPIPE, "the helper process has ended"};
  return written;
}

int run_notice_helper() {
  ::prctl(PR_SET_NAME, "hermitfs-notice");
  std::thread(fail_calls_after_the_daemon).detach();
  std::array<char, kMaxNoticeSize> notice{};
  for (;;) {
    const ssize_t size = TEMP_FAILURE_RETRY(::recv(STDIN_FILENO, notice.data(), notice.size(), 0));
    if (size <= 0) std::_Exit(0);
    ssize_t written = ::write(kHelpersDevice, notice.data(), size);
    if (written < 0) written = -errno;
    ::send(STDIN_FILENO, &written, sizeof written, MSG_NOSIGNAL);
  }
}

}  // namespace hermitfs
