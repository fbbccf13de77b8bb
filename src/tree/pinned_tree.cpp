#include "tree/pinned_tree.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <linux/openat2.h>
#include <sys/statfs.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "base/io.h"
#include "base/text.h"
#include "tree/disk_file.h"
#include "tree/ownership.h"
#include "tree/xattrs.h"

namespace hermitfs {
namespace {

constexpr int kMostLeaseWaits = 1000;

long open_beneath(int root, const RelPath& path, int flags, uint32_t mode) {
  open_how how{.flags = static_cast<uint64_t>(flags),
               .mode = (flags & O_CREAT) != 0 ? mode & ALLPERMS : 0,
               .resolve = RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS};
  return TEMP_FAILURE_RETRY(
      ::syscall(SYS_openat2, root, path.is_root() ? "." : path.str().c_str(), &how, sizeof how));
}

// The last name of `path`, for an *at() call on its parent.
std::string leaf(const RelPath& path) { return path.is_root() ? "." : std::string(path.name()); }

Error error_at(const RelPath& path, int code) {
  return os_error(path.is_root() ? "." : printable(path.str()), code);
}

Status checked(long returned, const RelPath& path) {
  return returned < 0 ? Status(error_at(path, errno)) : Status();
}

Result<UniqueFd> open_entry(int folder, const RelPath& path, int flags, uint32_t mode) {
  const int fd = TEMP_FAILURE_RETRY(
      ::openat(folder, leaf(path).c_str(), flags | O_NOFOLLOW | O_CLOEXEC, mode & ALLPERMS));
  TRY(checked(fd, path));
  return UniqueFd(fd);
}

}  // namespace

thread_local PinnedTree::Burst* PinnedTree::Burst::innermost_ = nullptr;

PinnedTree::Burst::Burst(const PinnedTree& tree)
    : tree_(tree), outer_(std::exchange(innermost_, this)) {}

PinnedTree::Burst::~Burst() { innermost_ = outer_; }

PinnedTree::Burst* PinnedTree::burst() const {
  Burst* const innermost = Burst::innermost_;
  return innermost != nullptr && &innermost->tree_ == this ? innermost : nullptr;
}

Result<std::shared_ptr<PinnedTree>> PinnedTree::pin(const std::string& root, Resolver resolver) {
  const std::string shown = printable(root);
  const std::unique_ptr<char, decltype(&std::free)> real(::realpath(root.c_str(), nullptr),
                                                         std::free);
  if (!real) return os_error(shown);

  std::shared_ptr<PinnedTree> tree(new PinnedTree);
  tree->root_path_ = real.get();
  tree->root_ =
      TRY(own_fd(::open(real.get(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC), shown));
  const int fd = tree->root_.get();
  struct statfs filesystem {};
  tree->on_overlay_ = ::fstatfs(fd, &filesystem) == 0 && filesystem.f_type == OVERLAYFS_SUPER_MAGIC;
  // A no-op chown makes the overlay copy the root up now. Later, that would change its birth time.
  if (tree->on_overlay_) std::ignore = ::fchownat(fd, "", -1, -1, AT_EMPTY_PATH);

  struct stat status {};
  TRY(check_call(::fstat(fd, &status), shown));
  tree->root_device_ = status.st_dev;
  tree->root_id_ = TRY(tree->stat_fd(fd)).id;
  if (resolver == Resolver::kOpenat2 && own_fd(open_beneath(fd, {}, O_PATH | O_CLOEXEC, 0), ""))
    tree->resolver_ = resolver;
  return tree;
}

Result<std::shared_ptr<PinnedTree>> PinnedTree::with_xattr_digests() const {
  std::shared_ptr<PinnedTree> tree(new PinnedTree);
  tree->root_ = TRY(own_fd(::fcntl(root_.get(), F_DUPFD_CLOEXEC, 3), printable(root_path_)));
  tree->root_path_ = root_path_;
  tree->root_id_ = root_id_;
  tree->root_device_ = root_device_;
  tree->on_overlay_ = on_overlay_;
  tree->xattr_digests_ = true;
  tree->resolver_ = resolver_;
  return tree;
}

// The open descriptor keeps the inode number from being reused, so that number is proof enough.
Status PinnedTree::check_root() const {
  struct stat status {};
  if (::lstat(root_path_.c_str(), &status) == 0 && status.st_dev == root_device_ &&
      status.st_ino == root_id_.inode)
    return {};
  return Error{ESTALE, printable(root_path_) + " was moved, replaced or removed; mount it again"};
}

Result<UniqueFd> PinnedTree::open_fd(const RelPath& path, int flags, uint32_t mode) const {
  if (burst() == nullptr || path.is_root()) return resolve(path, flags, mode);
  return open_entry(TRY(open_parent(path))->get(), path, flags, mode);
}

Result<UniqueFd> PinnedTree::resolve(const RelPath& path, int flags, uint32_t mode) const {
  TRY(check_root());
  flags |= O_NOFOLLOW | O_CLOEXEC;
  if (resolver_ == Resolver::kOpenat2) {
    const long fd = open_beneath(root_.get(), path, flags, mode);
    if (fd >= 0) return UniqueFd(static_cast<int>(fd));
    // openat2 gives ELOOP for a symlink anywhere. walk() gives ENOTDIR for one in the middle.
    if (errno != ELOOP) return error_at(path, errno);
  }
  return walk(path, flags, mode);
}

Result<UniqueFd> PinnedTree::walk(const RelPath& path, int flags, uint32_t mode) const {
  UniqueFd folder;
  const auto here = [&] { return folder ? folder.get() : root_.get(); };
  const RelPath parent = path.parent();
  for (const std::string_view name : parent.names()) {
    const int next =
        ::openat(here(), std::string(name).c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    TRY(checked(next, path));
    folder = UniqueFd(next);
  }
  return open_entry(here(), path, flags, mode);
}

// A Burst caches only the latest path's parent, so none of its own calls can move that folder.
Result<std::shared_ptr<UniqueFd>> PinnedTree::open_parent(const RelPath& path) const {
  RelPath folder = path.parent();
  Burst* const current = burst();
  if (current != nullptr && current->folder_fd_ && current->folder_ == folder)
    return current->folder_fd_;
  auto parent = std::make_shared<UniqueFd>(TRY(resolve(folder, O_PATH | O_DIRECTORY, 0)));
  if (current != nullptr) {
    current->folder_ = std::move(folder);
    current->folder_fd_ = parent;
  }
  return parent;
}

Result<Attr> PinnedTree::stat_fd(int fd, const std::string& name) const {
  return read_attr(fd, name, root_device_, xattr_digests_);
}

Result<Attr> PinnedTree::stat(const RelPath& path) {
  if (path.is_root()) {
    TRY(check_root());
    return stat_fd(root_.get());
  }
  if (burst() == nullptr) return stat_fd(TRY(resolve(path, O_PATH, 0)).get());
  Result<Attr> attr = stat_fd(TRY(open_parent(path))->get(), leaf(path));
  if (!attr) return error_at(path, attr.code());
  return attr;
}

Status PinnedTree::for_each_name(const RelPath& folder,
                                 const std::function<Status(int, Entry)>& visit) const {
  UniqueFd fd = TRY(open_fd(folder, O_RDONLY | O_DIRECTORY));
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(::fdopendir(fd.get()), ::closedir);
  if (!stream) return error_at(folder, errno);
  const int folder_fd = fd.release();
  for (;;) {
    errno = 0;
    const dirent* found = ::readdir(stream.get());
    if (found == nullptr) return errno == 0 ? Status() : error_at(folder, errno);
    std::string name = found->d_name;
    if (name == "." || name == "..") continue;
    // An unknown type counts as a folder, so that nobody assumes that nothing lies below it.
    const uint32_t type = found->d_type == DT_UNKNOWN ? S_IFDIR : DTTOIF(found->d_type);
    TRY(visit(folder_fd,
              {std::move(name), {.id = {.inode = found->d_ino}, .mode = type, .links = 1}}));
  }
}

Status PinnedTree::for_each(const RelPath& folder,
                            const std::function<Status(Entry)>& visit) const {
  return for_each_name(folder, [&](int folder_fd, Entry entry) {
    Result<Attr> attr = stat_fd(folder_fd, entry.name);
    if (attr.code() == ENOENT) return Status();  // removed since readdir
    if (attr) entry.attr = std::move(*attr);
    entry.attr.problem = attr.code();
    return visit(std::move(entry));
  });
}

Result<std::vector<Entry>> PinnedTree::list(const RelPath& folder) {
  std::vector<Entry> entries;
  TRY(for_each(folder, [&](Entry entry) {
    entries.push_back(std::move(entry));
    return Status();
  }));
  std::ranges::sort(entries, {}, &Entry::name);
  // A name that is replaced during the listing can come twice.
  entries.erase(std::ranges::unique(entries, {}, &Entry::name).begin(), entries.end());
  return entries;
}

Result<std::unique_ptr<File>> PinnedTree::open(const RelPath& path, const OpenOptions& options) {
  auto opened = open_by_name(path, options);
  if (options.held && options.expected && is_gone(opened.code()))
    return open_held(*options.expected, options.flags);
  std::unique_ptr<DiskFile> file = TRY(std::move(opened));
  if (options.held && !options.expected) TRY(hold(*file));
  return file;
}

Status PinnedTree::hold(DiskFile& file) {
  const FileId id = TRY(file.stat()).id;
  const Lock lock(held_mutex_);
  std::erase_if(held_, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<const UniqueFd> fd = held_[id].lock();
  if (!fd)
    fd = std::make_shared<UniqueFd>(
        TRY(own_fd(::fcntl(file.descriptor(), F_DUPFD_CLOEXEC, 3), "open")));
  held_[id] = fd;
  file.keep(std::move(fd));
  return {};
}

Result<std::unique_ptr<File>> PinnedTree::open_held(const FileId& id, int flags) {
  TRY(check_root());
  Lock lock(held_mutex_);
  const auto found = held_.find(id);
  const auto held = found == held_.end() ? nullptr : found->second.lock();
  lock.unlock();
  if (!held) return os_error("open", ESTALE);
  const int fd =
      ::open(proc_path(held->get()).c_str(), (flags & (O_ACCMODE | O_TRUNC)) | O_CLOEXEC);
  return std::make_unique<DiskFile>(TRY(own_fd(fd, "open")), root_device_, xattr_digests_);
}

Result<std::unique_ptr<DiskFile>> PinnedTree::open_by_name(const RelPath& path,
                                                           const OpenOptions& options) {
  const auto check_identity = [&](const Attr& attr) {
    return !options.expected || attr.id == *options.expected ? Status() : error_at(path, ESTALE);
  };
  // An overlay gives a file a new identity when it is first opened for writing.
  const bool may_copy_up = on_overlay_ && options.expected;
  if (may_copy_up) TRY(check_identity(TRY(stat(path))));

  const int flags = (options.flags & (O_ACCMODE | O_CREAT | O_EXCL)) | O_NONBLOCK | O_NOCTTY;
  // A file is truncated only after its identity was checked, if there is an identity to check.
  const bool truncate = (options.flags & O_TRUNC) != 0;
  const bool truncate_now = truncate && !options.expected;
  const auto try_open = [&] {
    return open_fd(path, flags | (truncate_now ? O_TRUNC : 0), options.mode);
  };
  Result<UniqueFd> fd = try_open();
  // O_NONBLOCK is meant for FIFOs, but also fails during the brief lease of sync::has_writer().
  for (int tries = 0; fd.code() == EWOULDBLOCK && tries < kMostLeaseWaits; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    fd = try_open();
  }
  auto file = std::make_unique<DiskFile>(TRY(std::move(fd)), root_device_, xattr_digests_);
  const Attr attr = TRY(file->stat());
  if (!may_copy_up) TRY(check_identity(attr));
  if (!attr.is_file()) return error_at(path, attr.is_folder() ? EISDIR : EINVAL);
  if (truncate && !truncate_now) {
    if ((options.flags & O_ACCMODE) == O_RDONLY)
      TRY(open(path, {.flags = O_WRONLY | O_TRUNC, .expected = attr.id}));
    else
      TRY(file->change({.size = 0}));
  }
  return file;
}

Status PinnedTree::make(const RelPath& path, uint32_t mode) {
  if (!S_ISDIR(mode) && !S_ISFIFO(mode) && !S_ISSOCK(mode)) return error_at(path, EPERM);
  const auto parent = TRY(open_parent(path));
  return checked(S_ISDIR(mode) ? ::mkdirat(parent->get(), leaf(path).c_str(), mode & ALLPERMS)
                               : ::mknodat(parent->get(), leaf(path).c_str(), mode, 0),
                 path);
}

Status PinnedTree::symlink(const RelPath& path, const std::string& target) {
  const auto parent = TRY(open_parent(path));
  return checked(::symlinkat(target.c_str(), parent->get(), leaf(path).c_str()), path);
}

Status PinnedTree::link(const RelPath& existing, const RelPath& path) {
  const auto from = TRY(open_parent(existing));
  const auto to = TRY(open_parent(path));
  return checked(::linkat(from->get(), leaf(existing).c_str(), to->get(), leaf(path).c_str(), 0),
                 path);
}

Status PinnedTree::unlink(const RelPath& path) {
  const auto parent = TRY(open_parent(path));
  return checked(::unlinkat(parent->get(), leaf(path).c_str(), 0), path);
}

Status PinnedTree::rmdir(const RelPath& path) {
  const auto parent = TRY(open_parent(path));
  return checked(::unlinkat(parent->get(), leaf(path).c_str(), AT_REMOVEDIR), path);
}

Status PinnedTree::rename(const RelPath& from, const RelPath& to, unsigned flags) {
  if ((flags & ~(RENAME_NOREPLACE | RENAME_EXCHANGE)) != 0) return error_at(from, EINVAL);
  const auto source = TRY(open_parent(from));
  const auto target = TRY(open_parent(to));
  return checked(
      ::renameat2(source->get(), leaf(from).c_str(), target->get(), leaf(to).c_str(), flags), from);
}

Status PinnedTree::change(const RelPath& path, const AttrChange& change) {
  if (change.size) TRY(TRY(open(path, {.flags = O_WRONLY}))->change({.size = change.size}));
  if (change.xattr) {
    const UniqueFd fd = TRY(open_fd(path, O_PATH));
    TRY(change_xattr(fd.get(), *change.xattr));
  }
  const auto parent = TRY(open_parent(path));
  const std::string name = leaf(path);
  if (change.mode &&
      ::fchmodat(parent->get(), name.c_str(), *change.mode & ALLPERMS, AT_SYMLINK_NOFOLLOW) != 0) {
    // The C library needs /proc for AT_SYMLINK_NOFOLLOW, and a bare sandbox may lack it.
    if (errno != EOPNOTSUPP) return error_at(path, errno);
    const auto fd = open_fd(path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
    if (!fd) return error_at(path, fd.code() == ELOOP ? EOPNOTSUPP : fd.code());
    TRY(checked(::fchmod(fd->get(), *change.mode & ALLPERMS), path));
  }
  return checked(
      ::utimensat(parent->get(), name.c_str(), times_of(change).data(), AT_SYMLINK_NOFOLLOW), path);
}

Result<Xattrs> PinnedTree::xattrs(const RelPath& path) {
  const UniqueFd fd = TRY(open_fd(path, O_PATH));
  return read_xattrs(fd.get());
}

void PinnedTree::inherit(const RelPath& heir, const RelPath& predecessor, bool user_xattrs) {
  const auto from = open_fd(predecessor, O_PATH);
  const auto to = open_fd(heir, O_PATH);
  struct stat old {};
  struct stat fresh {};
  if (!from || !to || ::fstat(from->get(), &old) != 0 || ::fstat(to->get(), &fresh) != 0) return;
  // A new file with another owner or a second name may be someone else's, so it is left as it is.
  if (S_ISREG(old.st_mode) && S_ISREG(fresh.st_mode) && fresh.st_nlink == 1 &&
      fresh.st_uid == ::geteuid())
    inherit_ownership(from->get(), to->get(), user_xattrs);
}

Status PinnedTree::sync_folder(const RelPath& folder) {
  const UniqueFd fd = TRY(open_fd(folder, O_RDONLY | O_DIRECTORY));
  return checked(::fsync(fd.get()), folder);
}

Result<Space> PinnedTree::space() {
  struct statfs found {};
  TRY(check_call(::fstatfs(root_.get(), &found), "statfs"));
  return Space{static_cast<uint64_t>(found.f_frsize),
               found.f_blocks,
               found.f_bfree,
               found.f_bavail,
               found.f_files,
               found.f_ffree};
}

}  // namespace hermitfs
