#include "fs/replay_helper.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <span>

#include "base/codec.h"
#include "base/io.h"

namespace hermitfs {
namespace {

// Two paths of 2,048 names each fit.
constexpr size_t kMaxOrderSize = 64 << 10;

using Hops = std::span<const ReplayOrder::Hop>;

Status check_own_mount(const ReplayOrder& order, int fd) {
  struct statfs found {};
  TRY(check_call(::fstatfs(fd, &found), "statfs"));
  if (found.f_files != order.token) return os_error("mountpoint", EXDEV);
  return (found.f_flags & ST_RDONLY) != 0 ? os_error("mountpoint", EROFS) : Status();
}

// The kernel never trusts its cache for a name that is to be made. The call itself fails.
Status force_lookup(const ReplayOrder& order, int folder, const ReplayOrder::Hop& hop) {
  if (!hop.forced) return {};
  TRY(check_own_mount(order, folder));
  ::mknodat(folder, hop.name.c_str(), S_IFREG, 0);
  return {};
}

Result<UniqueFd> open_hops(const ReplayOrder& order, Hops hops) {
  constexpr int kFlags = O_PATH | O_NOFOLLOW | O_CLOEXEC;
  UniqueFd at = TRY(own_fd(::open(order.mountpoint.c_str(), kFlags), "mountpoint"));
  for (const ReplayOrder::Hop& hop : hops) {
    TRY(force_lookup(order, at.get(), hop));
    at = TRY(own_fd(::openat(at.get(), hop.name.c_str(), kFlags), "open"));
  }
  return at;
}

Result<UniqueFd> open_parent_of(const ReplayOrder& order, Hops hops) {
  if (hops.empty()) return os_error("order", EINVAL);
  UniqueFd parent = TRY(open_hops(order, hops.first(hops.size() - 1)));
  TRY(force_lookup(order, parent.get(), hops.back()));
  return parent;
}

Status replay_name_change(const ReplayOrder& order) {
  using enum ReplayOrder::Call;
  const UniqueFd parent = TRY(open_parent_of(order, order.path));
  const char* name = order.path.back().name.c_str();
  UniqueFd source;
  if (order.call == kRename) {
    source = TRY(open_parent_of(order, order.from));
    TRY(check_own_mount(order, source.get()));
  }
  TRY(check_own_mount(order, parent.get()));
  if (order.call == kRename)
    return check_call(::renameat(source.get(), order.from.back().name.c_str(), parent.get(), name),
                      "rename");
  if (order.call == kRemove)
    return check_call(::unlinkat(parent.get(), name, order.is_folder ? AT_REMOVEDIR : 0), "remove");
  return check_call(order.is_folder ? ::mkdirat(parent.get(), name, S_IRWXU)
                                    : ::mknodat(parent.get(), name, S_IFREG | S_IRWXU, 0),
                    "make");
}

Status carry_out(const ReplayOrder& order) {
  using enum ReplayOrder::Call;
  if (order.call == kMake || order.call == kRemove || order.call == kRename)
    return replay_name_change(order);
  const UniqueFd entry = TRY(open_hops(order, order.path));
  if (order.call == kLookUp) return {};
  TRY(check_own_mount(order, entry.get()));
  const std::string path = proc_path(entry.get());
  if (order.call != kClose) {
    const std::array<timespec, 2> times{
        {{0, order.call == kTouch ? UTIME_NOW : UTIME_OMIT}, {0, UTIME_NOW}}};
    return check_call(::utimensat(AT_FDCWD, path.c_str(), times.data(), 0), "set times");
  }
  // The kernel opens a FIFO without the daemon, and its reader would see the end of its input.
  struct stat status {};
  TRY(check_call(::fstat(entry.get(), &status), "stat"));
  if (S_ISREG(status.st_mode))
    TRY(own_fd(::open(path.c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC), "open"));
  return {};
}

}  // namespace

int run_replay_helper() {
  ::prctl(PR_SET_NAME, "hermitfs-replay");
  std::string packet(kMaxOrderSize, '\0');
  for (;;) {
    const ssize_t size = TEMP_FAILURE_RETRY(::recv(STDIN_FILENO, packet.data(), packet.size(), 0));
    if (size <= 0) return size < 0 ? 1 : 0;
    const auto order = decode<ReplayOrder>({packet.data(), static_cast<size_t>(size)});
    const int code = order ? carry_out(*order).code() : order.code();
    if (::send(STDIN_FILENO, &code, sizeof code, MSG_NOSIGNAL) < 0) return 1;
  }
}

}  // namespace hermitfs
