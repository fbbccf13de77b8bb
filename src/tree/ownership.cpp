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
Xattrs read_inherited_attributes(const std::string& path) {
  Xattrs attributes;
  if (::listxattr(path.c_str(), nullptr, 0) <= 0) return attributes;
  std::string names(XATTR_LIST_MAX, '\0');
  names.resize(std::max<ssize_t>(0, ::listxattr(path.c_str(), names.data(), names.size())));
  std::string value(XATTR_SIZE_MAX, '\0');
  for (size_t at = 0; at < names.size(); at = names.find('\0', at) + 1) {
    const char* name = &names[at];
    if (is_never_inherited(name)) continue;
    const ssize_t size = ::getxattr(path.c_str(), name, value.data(), value.size());
    if (size >= 0) attributes.push_back({name, value.substr(0, size)});
  }
  return attributes;
}

// Setting a `user.` attribute needs write permission, and setting an ACL changes the mode.
void write_inherited_attribute(const std::string& path, const Xattr& attribute, mode_t mode) {
  const auto set = [&] {
    return ::setxattr(path.c_str(), attribute.name.c_str(), attribute.value.data(),
                      attribute.value.size(), 0);
  };
  if (set() != 0 && errno == EACCES && ::chmod(path.c_str(), mode | S_IWUSR) == 0) set();
  ::chmod(path.c_str(), mode);
}

}  // namespace

std::optional<Ownership> read_ownership(int fd) {
  struct stat file {};
  if (::fstat(fd, &file) != 0) return std::nullopt;
  return Ownership{file.st_uid, file.st_gid,
                   S_ISREG(file.st_mode) ? read_inherited_attributes(proc_path(fd)) : Xattrs()};
}

void apply_ownership(const Ownership& ownership, int fd) {
  struct stat file {};
  if (::fstat(fd, &file) != 0) return;
  if (S_ISREG(file.st_mode))
    for (const Xattr& attribute : ownership.attributes)
      write_inherited_attribute(proc_path(fd), attribute, file.st_mode & ALLPERMS);
  if (ownership.user == file.st_uid && ownership.group == file.st_gid) return;
  // Only root may give a file away, but its owner may choose among their own groups.
  if (::fchownat(fd, "", ownership.user, ownership.group, AT_EMPTY_PATH) != 0 &&
      ownership.group != file.st_gid)
    std::ignore = ::fchownat(fd, "", -1, ownership.group, AT_EMPTY_PATH);
}

void inherit_ownership(int from_fd, int to_fd, bool user_xattrs) {
  std::optional<Ownership> ownership = read_ownership(from_fd);
  if (!ownership) return;
  if (!user_xattrs)
    std::erase_if(ownership->attributes,
                  [](const Xattr& each) { return is_user_xattr(each.name); });
  apply_ownership(*ownership, to_fd);
}

}  // namespace hermitfs
