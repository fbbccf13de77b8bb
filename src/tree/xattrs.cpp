#include "tree/xattrs.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "base/codec.h"
#include "base/digest.h"
#include "base/io.h"

namespace hermitfs {
namespace {

// listxattrat(2), from Linux 6.13. The number is the same on every CPU that an agent is built for.
constexpr long kListXattrAt = 465;

// As listxattr(2). The way through /proc costs a listing three times as much as listxattrat.
ssize_t list_xattr_names(int fd, const std::string& name, char* names, size_t size) {
  if (name.empty()) {
    const ssize_t listed = ::flistxattr(fd, names, size);
    return listed < 0 && errno == EBADF ? ::listxattr(proc_path(fd).c_str(), names, size) : listed;
  }
  static std::atomic<bool> has_call = true;
  if (has_call) {
    const long listed = ::syscall(kListXattrAt, fd, name.c_str(), AT_SYMLINK_NOFOLLOW, names, size);
    if (listed >= 0 || (errno != ENOSYS && errno != EPERM)) return listed;
    has_call = false;
  }
  return ::llistxattr((proc_path(fd) + '/' + name).c_str(), names, size);
}

}  // namespace

bool is_user_xattr(std::string_view name) {
  return name.starts_with("user.") && name != "user." && name.size() <= XATTR_NAME_MAX &&
         name.find('\0') == std::string_view::npos;
}

Result<Xattrs> read_xattrs(int fd) {
  Xattrs xattrs;
  std::array<char, XATTR_LIST_MAX> buffer;
  const ssize_t listed = list_xattr_names(fd, "", buffer.data(), buffer.size());
  if (listed < 0 && errno != EOPNOTSUPP) return os_error("listxattr");
  for (ssize_t at = 0; at < listed;) {
    const std::string_view name = &buffer[at];
    if (is_user_xattr(name)) xattrs.push_back({std::string(name)});
    at += std::ssize(name) + 1;
  }
  std::ranges::sort(xattrs, {}, &Xattr::name);
  size_t room = kMaxXattrBytes;
  for (Xattr& xattr : xattrs) {
    const ssize_t size =
        ::getxattr(proc_path(fd).c_str(), xattr.name.c_str(), buffer.data(), buffer.size());
    xattr.problem = size < 0 ? errno : static_cast<size_t>(size) > room ? E2BIG : 0;
    if (xattr.problem == 0) xattr.value.assign(buffer.data(), size);
    room -= xattr.value.size();
  }
  std::erase_if(xattrs, [](const Xattr& xattr) { return xattr.problem == ENODATA; });
  for (Xattr& xattr : xattrs)
    if (xattr.problem != 0 && xattr.problem != EACCES && xattr.problem != E2BIG)
      xattr.problem = EIO;
  return xattrs;
}

Status change_xattr(int fd, const XattrChange& change) {
  if (!is_user_xattr(change.name)) return os_error("setxattr", EOPNOTSUPP);
  const std::string path = proc_path(fd);
  if (!change.value)
    return check_call(::removexattr(path.c_str(), change.name.c_str()), "removexattr");
  return check_call(::setxattr(path.c_str(), change.name.c_str(), change.value->data(),
                               change.value->size(), change.flags),
                    "setxattr");
}

uint64_t digest_of_xattrs(const Xattrs& xattrs) {
  return xattrs.empty() ? 0 : Digest::of(encode(xattrs)).low | 1;
}

uint64_t probe_xattrs(int fd, const std::string& name) {
  // No attributes have this digest, so whoever wants them asks, and learns of the failure.
  constexpr uint64_t kUnreadable = 2;
  std::array<char, 256> names;
  const ssize_t listed = list_xattr_names(fd, name, names.data(), names.size());
  if (listed < 0 && errno != ERANGE && errno != E2BIG) return 0;
  if (listed >= 0 && std::string_view(names.data(), listed).find("user.") == std::string_view::npos)
    return 0;
  const UniqueFd entry(name.empty() ? -1
                                    : ::openat(fd, name.c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC));
  const Result<Xattrs> xattrs = read_xattrs(name.empty() ? fd : entry.get());
  return xattrs ? digest_of_xattrs(*xattrs) : kUnreadable;
}

Status check_xattrs(const Xattrs& xattrs) {
  size_t names = 0;
  size_t values = 0;
  std::string_view last;
  for (const auto& [name, value, problem] : xattrs) {
    names += name.size() + 1;
    values += value.size();
    if (!is_user_xattr(name) || name <= last)
      return Error{EIO, "an extended attribute's name is not in `user.`, or is out of order"};
    if (problem != 0 && problem != EACCES && problem != E2BIG && problem != EIO)
      return Error{EIO, "an extended attribute has an unknown error"};
    if (value.size() > XATTR_SIZE_MAX || names > XATTR_LIST_MAX || values > kMaxXattrBytes)
      return Error{EIO, "a file's extended attributes are larger than the limit"};
    last = name;
  }
  return {};
}

}  // namespace hermitfs
