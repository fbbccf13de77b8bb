#include "agent/hard_link_watcher.h"

#include <fcntl.h>
#include <sys/inotify.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/io.h"
#include "base/text.h"
#include "tree/watcher.h"

namespace hermitfs {

bool HardLinkWatcher::watch(const RelPath& path, Attr& attr) {
  static const size_t kLimit = inotify_watch_share();
  if (!inotify_) inotify_ = UniqueFd(::inotify_init1(IN_NONBLOCK | IN_CLOEXEC));
  const auto opened = inotify_ ? tree_->open_fd(path, O_PATH) : os_error("inotify");
  if (!opened) return false;
  // Without IN_MASK_ADD, a watch that is there already would miss events while its mask is set.
  const int descriptor =
      ::inotify_add_watch(fd(), proc_path(opened->get()).c_str(),
                          IN_MODIFY | IN_CLOSE_WRITE | IN_ATTRIB | IN_ONESHOT | IN_MASK_ADD);
  if (descriptor < 0) return false;
  auto since_watched = tree_->stat_fd(opened->get());
  if (!watches_.contains(descriptor) && (!since_watched || watches_.size() >= kLimit)) {
    ::inotify_rm_watch(fd(), descriptor);
    return false;
  }
  if (!since_watched) return false;
  attr = std::move(*since_watched);
  watches_.try_emplace(descriptor, Watch{attr.id, now_()});
  return true;
}

std::vector<FileId> HardLinkWatcher::take_lapsed() {
  std::vector<FileId> lapsed;
  if (!inotify_) return lapsed;
  bool overflowed = false;
  std::array<std::byte, 256 * sizeof(inotify_event)> bytes;
  for (ssize_t size = 0; (size = ::read(fd(), bytes.data(), bytes.size())) > 0;) {
    for (ssize_t at = 0; at < size;) {
      inotify_event event{};
      std::memcpy(&event, &bytes.at(at), sizeof event);
      at += static_cast<ssize_t>(sizeof event + event.len);
      overflowed |= (event.mask & IN_Q_OVERFLOW) != 0;
      if (const auto watch = watches_.extract(event.wd)) lapsed.push_back(watch.mapped().id);
    }
  }
  const auto now = now_();
  for (auto oldest = watches_.begin();
       oldest != watches_.end() && (overflowed || now - oldest->second.since >= kLife);
       oldest = watches_.erase(oldest)) {
    ::inotify_rm_watch(fd(), oldest->first);
    lapsed.push_back(oldest->second.id);
  }
  return lapsed;
}

}  // namespace hermitfs
