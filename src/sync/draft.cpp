#include "sync/draft.h"

#include <fcntl.h>
#include <sys/file.h>

#include <array>
#include <atomic>

#include "base/clock.h"
#include "base/io.h"
#include "sync/side.h"

namespace hermitfs::sync {
namespace {

constexpr std::string_view kDraftPrefix = ".hermitfs-";
constexpr std::string_view kDraftSuffix = ".tmp";
constexpr size_t kDraftDigits = 16;

// A folder cannot be locked for writing, but it can be asked whether it could.
struct flock swap_lock(short type) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_len = 1};
}

}  // namespace

std::string unique_tag() {
  static const std::string process = std::to_string(::getpid()) + std::to_string(wall_clock_ns());
  static std::atomic<uint64_t> count = 0;
  return Digest::of(process + std::to_string(++count)).hex().substr(0, kDraftDigits);
}

bool is_draft_name(std::string_view name) {
  return name.size() == kDraftPrefix.size() + kDraftDigits + kDraftSuffix.size() &&
         name.starts_with(kDraftPrefix) && name.ends_with(kDraftSuffix) &&
         name.find_first_not_of("0123456789abcdef", kDraftPrefix.size()) ==
             name.size() - kDraftSuffix.size();
}

Result<RelPath> draft_path_beside(const RelPath& path) {
  return path.parent().child(std::string(kDraftPrefix).append(unique_tag()).append(kDraftSuffix));
}

// The order matters: a SwapLock is taken before a draft's own lock goes.
bool reclaim_draft(PinnedTree& tree, const RelPath& path) {
  const Result<UniqueFd> file = open_regular(tree, path);
  if (file && ::flock(file->get(), LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK) return false;
  if (SwapLock::is_held(tree)) return false;
  std::ignore = tree.unlink(path);
  return true;
}

Result<UniqueFd> open_regular(const PinnedTree& tree, const RelPath& path, uint64_t* size) {
  UniqueFd file = TRY(tree.open_fd(path, O_RDONLY | O_NONBLOCK | O_NOCTTY));
  struct stat facts {};
  TRY(check_call(::fstat(file.get(), &facts), "stat"));
  if (!S_ISREG(facts.st_mode)) return Error{kRaced, "it is no longer a regular file"};
  if (size != nullptr) *size = facts.st_size;
  return file;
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

Result<std::unique_ptr<Draft>> Draft::file_beside(PinnedTree& tree, const RelPath& target,
                                                  uint32_t mode) {
  RelPath path = TRY(draft_path_beside(target));
  UniqueFd file = TRY(tree.open_fd(path, O_RDWR | O_CREAT | O_EXCL, mode | S_IRUSR));
  ::flock(file.get(), LOCK_EX | LOCK_NB);  // see reclaim_draft()
  std::unique_ptr<Draft> draft(new Draft(tree, std::move(path)));
  draft->file_ = std::move(file);
  return draft;
}

Result<std::unique_ptr<Draft>> Draft::symlink_beside(PinnedTree& tree, const RelPath& target,
                                                     const std::string& content) {
  RelPath path = TRY(draft_path_beside(target));
  TRY(tree.symlink(path, content));
  return std::unique_ptr<Draft>(new Draft(tree, std::move(path)));
}

Draft::~Draft() {
  if (present_) std::ignore = tree_.unlink(path_);
}

Status Draft::append(std::string_view data) {
  if (data.empty()) return {};
  ends_in_hole_ = is_worth_a_hole(data);
  if (!ends_in_hole_) TRY(write_at(file_.get(), size_, data));
  hasher_.add(data);
  size_ += data.size();
  return {};
}

void Draft::append_hole(uint64_t length) {
  ends_in_hole_ = true;
  hasher_.add_zeros(length);
  size_ += length;
}

Status Draft::continue_from(const Content& start, const Node& node) {
  TRY(start.add_to(hasher_, 0, node.size));
  if (hasher_.digest() != node.digest) return changed_meanwhile();
  size_ = node.size;
  tail_only_ = true;
  return {};
}

Result<Node> Draft::seal(const Node& wanted) {
  if (size_ != wanted.size || hasher_.digest() != wanted.digest)
    return Error{kRaced, "the bytes that came do not match their digest"};
  if (ends_in_hole_) TRY(check_call(::ftruncate(fd(), static_cast<off_t>(size_)), "truncate"));
  const Attr attr = TRY(set_mode_and_time(tree_, fd(), wanted));
  Node sealed = wanted;
  sealed.mode = attr.mode & kCarriedModeBits;
  sealed.mtime_ns = attr.mtime_ns;
  return sealed;
}

void Draft::start_writeback() {
  if (file_) ::sync_file_range(file_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
}

Result<Attr> set_mode_and_time(const PinnedTree& tree, int fd, const Node& wanted) {
  const std::array times{timespec{0, UTIME_OMIT}, to_timespec(wanted.mtime_ns)};
  ::futimens(fd, times.data());
  const Attr attr = TRY(tree.stat_fd(fd));
  if ((attr.mode & kCarriedModeBits) == wanted.mode || ::fchmod(fd, wanted.mode) != 0) return attr;
  return tree.stat_fd(fd);
}

}  // namespace hermitfs::sync
