#include "tree/disk_file.h"

#include <fcntl.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>

#include "base/io.h"
#include "tree/xattrs.h"

namespace hermitfs {

Result<Attr> read_attr(int fd, const std::string& name, uint64_t root_device, bool xattr_digest) {
  static const uid_t kUser = ::geteuid();
  struct statx found {};
  TRY(check_call(::statx(fd, name.c_str(), AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH | AT_NO_AUTOMOUNT,
                         STATX_BASIC_STATS | STATX_BTIME, &found),
                 "stat"));
  const auto ns = [](const statx_timestamp& time) { return to_ns(time.tv_sec, time.tv_nsec); };
  const uint64_t device = makedev(found.stx_dev_major, found.stx_dev_minor);
  Attr attr{
      .id = {device == root_device ? 0 : device, found.stx_ino,
             (found.stx_mask & STATX_BTIME) != 0 ? ns(found.stx_btime) : 0},
      .mode = found.stx_mode,
      .links = found.stx_nlink,
      .size = found.stx_size,
      .blocks = found.stx_blocks,
      .atime_ns = ns(found.stx_atime),
      .mtime_ns = ns(found.stx_mtime),
      .ctime_ns = ns(found.stx_ctime),
      .owned = kUser == 0 || kUser == found.stx_uid,
  };
  if (attr.is_symlink()) {
    std::array<char, RelPath::kMaxLength> target;
    const ssize_t size = ::readlinkat(fd, name.c_str(), target.data(), target.size());
    if (size > 0) attr.target.assign(target.data(), size);
  }
  if (xattr_digest && (attr.is_file() || attr.is_folder()))
    attr.xattr_digest = probe_xattrs(fd, name);
  return attr;
}

std::array<timespec, 2> times_of(const AttrChange& change) {
  const auto time = [](const std::optional<int64_t>& ns) {
    if (!ns) return timespec{0, UTIME_OMIT};
    return *ns == AttrChange::kNow ? timespec{0, UTIME_NOW} : to_timespec(*ns);
  };
  return {time(change.atime_ns), time(change.mtime_ns)};
}

Result<Attr> DiskFile::stat() { return read_attr(fd_.get(), "", root_device_, xattr_digests_); }

Result<Xattrs> DiskFile::xattrs() { return read_xattrs(fd_.get()); }

Result<std::string> DiskFile::read(uint64_t offset, size_t size) {
  return read_at(fd_.get(), offset, size);
}

Status DiskFile::write(uint64_t offset, std::string_view data) {
  return write_at(fd_.get(), offset, data);
}

Status DiskFile::append(std::string_view data) {
  while (!data.empty()) {
    const iovec piece{const_cast<char*>(data.data()), data.size()};
    const ssize_t written = TEMP_FAILURE_RETRY(::pwritev2(fd_.get(), &piece, 1, 0, RWF_APPEND));
    // Kernels before 4.16, and gVisor, lack the flag.
    if (written < 0 && errno == EOPNOTSUPP) return write(TRY(stat()).size, data);
    if (written < 0) return os_error("write");
    data.remove_prefix(written);
  }
  return {};
}

Result<Attr> DiskFile::change(const AttrChange& change) {
  if (change.size)
    TRY(check_call(::ftruncate(fd_.get(), static_cast<off_t>(*change.size)), "truncate"));
  if (change.xattr) TRY(change_xattr(fd_.get(), *change.xattr));
  if (change.mode) TRY(check_call(::fchmod(fd_.get(), *change.mode & ALLPERMS), "chmod"));
  TRY(check_call(::futimens(fd_.get(), times_of(change).data()), "set times"));
  return stat();
}

Status DiskFile::allocate(int mode, uint64_t offset, uint64_t length) {
  return check_call(
      ::fallocate(fd_.get(), mode, static_cast<off_t>(offset), static_cast<off_t>(length)),
      "fallocate");
}

Result<uint64_t> DiskFile::seek(uint64_t offset, int whence) {
  const off_t found = ::lseek(fd_.get(), static_cast<off_t>(offset), whence);
  if (found < 0) return errno == ENXIO ? os_error("seek") : File::seek(offset, whence);
  return static_cast<uint64_t>(found);
}

Status DiskFile::sync() { return check_call(::fsync(fd_.get()), "fsync"); }

}  // namespace hermitfs
