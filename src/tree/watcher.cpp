#include "tree/watcher.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/statfs.h>
#include <sys/utsname.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <tuple>

#include "base/io.h"

namespace hermitfs {
namespace {

constexpr uint32_t kNameEvents = IN_CREATE | IN_DELETE | IN_MOVED_FROM | IN_MOVED_TO;
constexpr uint32_t kWriteEvents = IN_MODIFY | IN_CLOSE_WRITE;
constexpr uint32_t kFolderEvents = kNameEvents | kWriteEvents | IN_ATTRIB | IN_EXCL_UNLINK;
constexpr size_t kMaxFileWatches = 4096;

// gVisor misses changes made from outside it, and always gives this build date.
bool is_gvisor() {
  utsname kernel{};
  return ::uname(&kernel) == 0 && std::strstr(kernel.version, "Sun Jan 10 15:06:54 PST 2016");
}

struct InotifyEvent {
  int descriptor = 0;
  uint32_t mask = 0;
  uint32_t cookie = 0;  // pairs the two events of a move
  std::string_view name;
};

std::vector<InotifyEvent> parse_events(const std::string& bytes) {
  std::vector<InotifyEvent> events;
  for (size_t at = 0; at < bytes.size();) {
    inotify_event event{};
    std::memcpy(&event, &bytes[at], sizeof event);
    at += sizeof event;
    events.push_back({event.wd, event.mask, event.cookie, event.len > 0 ? &bytes[at] : ""});
    at += event.len;
  }
  return events;
}

// Turns inotify's events into PathEvents. Between two changes of names, each is kept only once.
class PathEventList {
 public:
  // `path` is that of the event's entry.
  void add(const InotifyEvent& event, RelPath path) {
    using enum PathEvent::Kind;
    const bool is_folder = (event.mask & IN_ISDIR) != 0;
    if ((event.mask & kNameEvents) != 0)
      seen_.clear();
    else if (!seen_.emplace(event.descriptor, event.mask, event.name).second)
      return;
    const auto push = [&](PathEvent::Kind kind) {
      list_.push_back({kind, std::move(path), is_folder});
    };
    switch (event.mask & ~IN_ISDIR) {
      case IN_CREATE:
        return push(kCreated);
      case IN_DELETE:
        return push(kRemoved);
      case IN_MOVED_FROM:
        moves_[event.cookie] = list_.size();
        return push(kMovedOut);
      case IN_MOVED_TO:
        if (const auto move = moves_.extract(event.cookie)) {
          PathEvent& first_half = list_[move.mapped()];
          first_half.kind = kMovedIn;
          first_half.from = std::exchange(first_half.path, std::move(path));
          return;
        }
        return push(kMovedIn);
      case IN_MODIFY:
        return push(is_folder ? kTouched : kWritten);
      case IN_CLOSE_WRITE:
        return push(kClosed);
      case IN_ATTRIB:
        return push(kTouched);
      default:
        return;
    }
  }

  std::vector<PathEvent> take() { return std::move(list_); }

 private:
  std::vector<PathEvent> list_;
  std::map<uint32_t, size_t> moves_;  // the places of unpaired ones, by cookie
  std::set<std::tuple<int, uint32_t, std::string_view>> seen_;
};

}  // namespace

bool is_shared_filesystem(int fd) {
  constexpr std::array<uint32_t, 9> kShared = {
      NFS_SUPER_MAGIC,  SMB_SUPER_MAGIC,  CIFS_SUPER_MAGIC, SMB2_SUPER_MAGIC, V9FS_MAGIC,
      FUSE_SUPER_MAGIC, CEPH_SUPER_MAGIC, AFS_FS_MAGIC,     0x0bd00bd0 /* Lustre */};
  struct statfs found {};
  return ::fstatfs(fd, &found) != 0 ||
         std::ranges::count(kShared, static_cast<uint32_t>(found.f_type)) > 0;
}

size_t inotify_watch_share() {
  constexpr size_t kMost = 1 << 16;
  constexpr size_t kLinuxDefault = 8192;
  const auto text = read_file("/proc/sys/fs/inotify/max_user_watches", 64);
  return std::min(kMost, (text ? std::strtoul(text->c_str(), nullptr, 10) : kLinuxDefault) / 4);
}

Watcher::Watcher(std::shared_ptr<const PinnedTree> tree) : tree_(std::move(tree)) {
  if (!is_gvisor()) inotify_ = UniqueFd(::inotify_init1(IN_NONBLOCK | IN_CLOEXEC));
}

// Watches for the loss of the root: a move of it or of a folder above, or a change to its entry in
// its parent. Its removal raises no event on the root itself, because we hold it open.
bool Watcher::watch_root() {
  if (root_watched_) return true;
  std::filesystem::path path = tree_->root_path();
  // "/" cannot move, so it is watched only as the root's parent.
  for (int level = 0; level < 2 || path != "/"; ++level, path = path.parent_path()) {
    const uint32_t events = IN_MOVE_SELF | IN_MASK_ADD | (level == 1 ? IN_DELETE | IN_MOVED_TO : 0);
    if (::inotify_add_watch(fd(), path.c_str(), events) < 0 && errno != EACCES) return false;
  }
  return root_watched_ = true;
}

bool Watcher::watch(const RelPath& folder) {
  if (!inotify_ || !watch_root()) return false;
  // Only the parent's watch tells when this folder moves.
  if (!folder.is_root() && !watches_entries(folder.parent()) && !watch(folder.parent()))
    return false;
  return static_cast<bool>(add(folder, true));
}

bool Watcher::watch_times(const RelPath& folder) {
  return descriptors_.contains(folder) || add(folder, false).code() != ENOSPC;
}

bool Watcher::watches_entries(const RelPath& folder) const {
  const auto known = descriptors_.find(folder);
  return known != descriptors_.end() && folders_.at(known->second).entries;
}

Status Watcher::add(const RelPath& folder, bool entries) {
  const UniqueFd opened = TRY(tree_->open_fd(folder, O_PATH | O_DIRECTORY));
  if (is_shared_filesystem(opened.get())) return os_error("inotify", EREMOTE);
  const int descriptor = ::inotify_add_watch(fd(), proc_path(opened.get()).c_str(),
                                             (entries ? kFolderEvents : kNameEvents) | IN_MASK_ADD);
  TRY(check_call(descriptor, "inotify"));
  // The folder is watched under another path: a bind mount, or a move that take() has yet to see.
  if (const auto known = folders_.find(descriptor); known != folders_.end()) {
    if (known->second.path != folder) return os_error("inotify", ESTALE);
    known->second.entries |= entries;
    return {};
  }
  // Another folder is watched under this path, and take() has yet to see it move away.
  if (!descriptors_.emplace(folder, descriptor).second) {
    ::inotify_rm_watch(fd(), descriptor);
    return os_error("inotify", ESTALE);
  }
  folders_.emplace(descriptor, Folder{folder, entries});
  return {};
}

void Watcher::watch_links(const RelPath& path) {
  if (!inotify_) return;
  const auto opened = tree_->open_fd(path, O_PATH);
  if (!opened) return;
  const auto attr = tree_->stat_fd(opened->get());
  if (!attr || !attr->is_file()) return;
  const int descriptor = ::inotify_add_watch(fd(), proc_path(opened->get()).c_str(), IN_ATTRIB);
  if (descriptor >= 0) files_[descriptor] = path;
  if (files_.size() > kMaxFileWatches) {
    ::inotify_rm_watch(fd(), files_.begin()->first);
    files_.erase(files_.begin());
  }
}

void Watcher::keep_only(const std::set<RelPath>& folders) {
  std::vector<RelPath> unwanted;
  for (const auto& [path, descriptor] : descriptors_)
    if (!folders.contains(path)) unwanted.push_back(path);
  for (const RelPath& path : unwanted) drop_below(path);
}

void Watcher::unwatch(const RelPath& folder) {
  drop_below(folder);
  std::erase_if(files_, [&](const auto& file) {
    return folder.contains(file.second) && ::inotify_rm_watch(fd(), file.first) == 0;
  });
}

int Watcher::backlog() const {
  int queued = 0;
  return inotify_ && ::ioctl(fd(), FIONREAD, &queued) == 0 ? queued : 0;
}

Watcher::Hints Watcher::take(bool follow_moves, bool with_events) {
  Hints hints;
  // Only what is queued now, so that a busy writer cannot keep us here.
  std::string bytes(backlog(), '\0');
  if (bytes.empty()) return hints;
  bytes.resize(std::max<ssize_t>(::read(fd(), bytes.data(), bytes.size()), 0));
  const std::vector<InotifyEvent> events = parse_events(bytes);
  const auto entry_of = [this](const InotifyEvent& event) -> Result<RelPath> {
    const auto folder = folders_.find(event.descriptor);
    if (folder == folders_.end() || !folder->second.entries) return Error{ENOENT, {}};
    return folder->second.path.child(event.name);
  };
  PathEventList path_events;
  const auto add_event = [&](const InotifyEvent& event) {
    if (!with_events || event.name.empty()) return;
    if (Result<RelPath> path = entry_of(event)) path_events.add(event, std::move(*path));
  };
  for (size_t at = 0; at < events.size(); ++at) {
    const InotifyEvent& event = events[at];
    add_event(event);
    if (follow_moves && event.mask == (IN_MOVED_FROM | IN_ISDIR) && at + 1 < events.size() &&
        events[at + 1].cookie == event.cookie) {
      const Result<RelPath> from = entry_of(event);
      if (const auto to = entry_of(events[at + 1]); from && to && follow(*from, *to, hints)) {
        add_event(events[++at]);
        continue;
      }
    }
    record(event.descriptor, event.mask, event.name, hints);
  }
  if (hints.lost || !tree_->check_root()) {
    drop_below({});
    root_watched_ = false;
    return {.lost = true};
  }
  hints.events = path_events.take();
  return hints;
}

void Watcher::record(int descriptor, uint32_t mask, std::string_view name, Hints& hints) {
  if ((mask & (IN_Q_OVERFLOW | IN_UNMOUNT)) != 0) hints.lost = true;
  if (const auto file = files_.find(descriptor); file != files_.end()) {
    hints.paths[file->second];
    if ((mask & IN_IGNORED) != 0) files_.erase(file);
    return;
  }
  const auto folder = folders_.find(descriptor);
  if (folder == folders_.end()) return;
  const auto& [watched, entries] = folder->second;
  if (!entries && !name.empty()) {
    hints.paths[watched];
    return;
  }
  const auto path = name.empty() ? watched : watched.child(name);
  if (!path) return;  // too deep for anyone to have listed
  Hint& hint = hints.paths[*path];
  ++hint.events;
  // Setting only a folder's modification time, as tar does, counts as a write too.
  if ((mask & kWriteEvents) != 0 && (mask & IN_ISDIR) == 0) {
    hint.written = true;
    hint.closed = (mask & IN_CLOSE_WRITE) != 0;
  }
  if ((mask & (kNameEvents | IN_IGNORED)) != 0) {
    hint.renamed = true;
    drop_below(*path);
  }
}

bool Watcher::follow(const RelPath& from, const RelPath& to, Hints& hints) {
  if (!descriptors_.contains(from)) return false;
  drop_below(to);
  for (auto watch = descriptors_.lower_bound(from);
       watch != descriptors_.end() && from.contains(watch->first);
       watch = descriptors_.erase(watch)) {
    const auto path = watch->first.moved(from, to);
    if (!path) return false;
    folders_.at(watch->second).path = *path;
    descriptors_.emplace(*path, watch->second);
  }
  // This fails if another folder is at `to` by now, as after an exchange.
  if (!add(to, false)) return false;
  for (auto& [descriptor, path] : files_)
    if (from.contains(path)) path = path.moved(from, to).value_or(path);
  for (auto hint = hints.paths.lower_bound(from);
       hint != hints.paths.end() && from.contains(hint->first); hint = hints.paths.erase(hint))
    if (const auto path = hint->first.moved(from, to)) hints.paths[*path] = hint->second;
  hints.paths[from].renamed = true;
  hints.paths[to];
  hints.paths[to.parent()];
  hints.moves.emplace_back(from, to);
  return true;
}

void Watcher::drop_below(const RelPath& folder) {
  auto watch = descriptors_.lower_bound(folder);
  for (; watch != descriptors_.end() && folder.contains(watch->first);
       watch = descriptors_.erase(watch)) {
    ::inotify_rm_watch(fd(), watch->second);
    folders_.erase(watch->second);
  }
}

}  // namespace hermitfs
