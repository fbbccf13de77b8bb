#include "fs/watch_scan.h"

#include <dirent.h>
#include <endian.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <string>

#include "base/io.h"
#include "base/text.h"

namespace hermitfs {
namespace {

// An inotify descriptor with a million watches takes about 130 MB.
constexpr size_t kMaxFdinfoSize = 256 << 20;

// The hexadecimal number after `key`, or its first `digits`; 0 if there is none.
uint64_t hex_field(std::string_view line, std::string_view key, size_t digits = 16) {
  const size_t at = line.find(key);
  return at == line.npos ? 0 : leading_number(line.substr(at + key.size(), digits), 16);
}

// Calls `visit` with the folder's descriptor and each name that is a number.
void for_each_numbered(const std::string& folder,
                       const std::function<void(int, const char*)>& visit) {
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(::opendir(folder.c_str()), ::closedir);
  if (!stream) return;
  while (const dirent* entry = ::readdir(stream.get()))
    if (entry->d_name[0] >= '0' && entry->d_name[0] <= '9')
      visit(::dirfd(stream.get()), entry->d_name);
}

}  // namespace

void parse_watches(std::string_view fdinfo, dev_t device, WatchMasks& masks) {
  const uint64_t kernel_device = (uint64_t{major(device)} << 20) | minor(device);
  while (!fdinfo.empty()) {
    const std::string_view line = fdinfo.substr(0, fdinfo.find('\n'));
    fdinfo.remove_prefix(std::min(line.size() + 1, fdinfo.size()));
    if (!line.starts_with("inotify ") || hex_field(line, " sdev:") != kernel_device) continue;
    // FUSE's file handle starts with the node's upper and lower half, each in the CPU's byte order.
    const uint64_t handle = hex_field(line, " f_handle:");
    const auto half = [](uint64_t bytes) -> uint64_t {
      return be32toh(static_cast<uint32_t>(bytes));
    };
    masks[(half(handle >> 32) << 32) | half(handle)] |=
        static_cast<uint32_t>(hex_field(line, " mask:"));
  }
}

WatchMasks scan_watches(dev_t device) {
  WatchMasks masks;
  const std::string self = std::to_string(::getpid());
  for_each_numbered("/proc", [&](int, const char* pid) {
    if (pid == self) return;
    const std::string process = std::string("/proc/") + pid;
    for_each_numbered(process + "/fd", [&](int folder, const char* fd) {
      std::array<char, 32> target;
      const ssize_t size = ::readlinkat(folder, fd, target.data(), target.size());
      if (size < 0 || std::string_view(target.data(), size) != "anon_inode:inotify") return;
      if (const auto fdinfo = read_file(process + "/fdinfo/" + fd, kMaxFdinfoSize))
        parse_watches(*fdinfo, device, masks);
    });
  });
  return masks;
}

}  // namespace hermitfs
