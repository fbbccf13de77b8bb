#include "sync/temp_file.h"

#include <fcntl.h>
#include <sys/file.h>

#include <array>

#include "base/clock.h"
#include "sync/writers.h"

namespace hermitfs::sync {
namespace {

// A folder cannot be write-locked, but F_OFD_GETLK tells whether a read lock would be in the way.
struct flock swap_lock(short type) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_len = 1};
}

// Nobody can hold a symlink open, so only its age tells that its rename is not about to come.
bool is_recent(PinnedTree& tree, const RelPath& path) {
  const Result<Attr> attr = tree.stat(path);
  return attr && !attr->is_file() &&
         std::chrono::abs(std::chrono::nanoseconds(wall_clock_ns() - attr->ctime_ns)) < 1min;
}

}  // namespace

// The order of the checks matters: swap_in() takes its SwapLock before it unlocks the file.
bool remove_if_abandoned(PinnedTree& tree, const RelPath& path) {
  const Result<UniqueFd> file = open_regular(tree, path);
  if (file && ::flock(file->get(), LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK) return false;
  if (file ? has_writer(file->get()) : is_recent(tree, path)) return false;
  if (SwapLock::is_held(tree)) return false;
  std::ignore = tree.unlink(path);
  return true;
}

SwapLock::SwapLock(const PinnedTree& tree) {
  Result<UniqueFd> root = tree.open_fd({}, O_RDONLY | O_DIRECTORY);
  if (!root) return;
  root_ = std::move(*root);
  struct flock lock = swap_lock(F_RDLCK);
  ::fcntl(root_.get(), F_OFD_SETLK, &lock);
}

bool SwapLock::is_held(const PinnedTree& tree) {
  const Result<UniqueFd> root = tree.open_fd({}, O_RDONLY | O_DIRECTORY);
  struct flock lock = swap_lock(F_WRLCK);
  return root && ::fcntl(root->get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

Result<std::unique_ptr<TempFile>> TempFile::file_beside(PinnedTree& tree, const RelPath& target,
                                                        uint32_t mode) {
  RelPath path = TRY(temp_path_beside(target));
  UniqueFd file = TRY(tree.open_fd(path, O_RDWR | O_CREAT | O_EXCL, mode | S_IRUSR));
  ::flock(file.get(), LOCK_EX | LOCK_NB);  // see remove_if_abandoned()
  std::unique_ptr<TempFile> temp(new TempFile(tree, std::move(path)));
  temp->file_.fd = std::move(file);
  return temp;
}

Result<std::unique_ptr<TempFile>> TempFile::symlink_beside(PinnedTree& tree, const RelPath& target,
                                                           const std::string& content) {
  RelPath path = TRY(temp_path_beside(target));
  TRY(tree.symlink(path, content));
  return std::unique_ptr<TempFile>(new TempFile(tree, std::move(path)));
}

Status TempFile::append(std::string_view data) {
  hasher_.add(data);
  return file_.write(data);
}

void TempFile::append_hole(uint64_t length) {
  hasher_.add_zeros(length);
  file_.size += length;
}

Status TempFile::continue_from(const Content& start, const Node& node) {
  TRY(start.add_to(hasher_, 0, node.size));
  if (hasher_.digest() != node.digest) return changed_meanwhile();
  file_.size = node.size;
  tail_only_ = true;
  return {};
}

Result<Node> TempFile::seal(const Node& wanted) {
  if (file_.size != wanted.size || hasher_.digest() != wanted.digest)
    return Error{kRaced, "the bytes that came do not match their digest"};
  TRY(file_.finish());
  const Attr attr = TRY(set_mode_and_time(tree_, fd(), wanted));
  Node sealed = wanted;
  sealed.mode = attr.mode & kSyncedModeBits;
  sealed.mtime_ns = attr.mtime_ns;
  return sealed;
}

void TempFile::start_writeback() {
  if (file_.fd) ::sync_file_range(fd(), 0, 0, SYNC_FILE_RANGE_WRITE);
}

Result<Attr> set_mode_and_time(const PinnedTree& tree, int fd, const Node& wanted) {
  const std::array times{timespec{0, UTIME_OMIT}, to_timespec(wanted.mtime_ns)};
  ::futimens(fd, times.data());
  const Attr attr = TRY(tree.stat_fd(fd));
  if ((attr.mode & kSyncedModeBits) == wanted.mode || ::fchmod(fd, wanted.mode) != 0) return attr;
  return tree.stat_fd(fd);
}

}  // namespace hermitfs::sync
