#include "tree/ownership.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <tuple>

#include "base/io.h"
#include "tree/xattrs.h"

namespace hermitfs {
namespace {

// These attributes grant privileges, sign the old content, or are an overlay's own records.
bool is_never_inherited(std::string_view attribute) {
  constexpr std::array kPrefixes = {"security.capability",  "security.ima",     "security.evm",
                                    "security.SMACK64EXEC", "trusted.overlay.", "user.overlay."};
  return std::ranges::any_of(kPrefixes,
                             [&](const char* prefix) { return attribute.starts_with(prefix); });
}

// The paths are in /proc, because the xattr calls that take a descriptor refuse an O_PATH one.
void copy_extended_attributes(const std::string& from, const std::string& to, mode_t mode,
                              bool user_xattrs) {
  if (::listxattr(from.c_str(), nullptr, 0) <= 0) return;
  std::string names(XATTR_LIST_MAX, '\0');
  names.resize(std::max<ssize_t>(0, ::listxattr(from.c_str(), names.data(), names.size())));
  std::string value(XATTR_SIZE_MAX, '\0');
  for (size_t at = 0; at < names.size(); at = names.find('\0', at) + 1) {
    const char* name = &names[at];
    if (is_never_inherited(name) || (!user_xattrs && is_user_xattr(name))) continue;
    const ssize_t size = ::getxattr(from.c_str(), name, value.data(), value.size());
    if (size < 0) continue;
    // Setting a `user.` attribute needs write permission, and setting an ACL changes the mode.
    if (::setxattr(to.c_str(), name, value.data(), size, 0) != 0 && errno == EACCES &&
        ::chmod(to.c_str(), mode | S_IWUSR) == 0)
      ::setxattr(to.c_str(), name, value.data(), size, 0);
    ::chmod(to.c_str(), mode);
  }
}

}  // namespace

void inherit_ownership(int from_fd, int to_fd, bool user_xattrs) {
  struct stat from {};
  struct stat to {};
  if (::fstat(from_fd, &from) != 0 || ::fstat(to_fd, &to) != 0) return;
  if (S_ISREG(from.st_mode) && S_ISREG(to.st_mode))
    copy_extended_attributes(proc_path(from_fd), proc_path(to_fd), to.st_mode & ALLPERMS,
                             user_xattrs);
  if (from.st_uid == to.st_uid && from.st_gid == to.st_gid) return;
  // Only root may give a file away, but its owner may choose among their own groups.
  if (::fchownat(to_fd, "", from.st_uid, from.st_gid, AT_EMPTY_PATH) != 0 &&
      from.st_gid != to.st_gid)
    std::ignore = ::fchownat(to_fd, "", -1, from.st_gid, AT_EMPTY_PATH);
}

}  // namespace hermitfs
