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
constexpr size_t kLeastHole = 64 << 10;

}  // namespace

bool is_draft_name(std::string_view name) {
  return name.size() == kDraftPrefix.size() + kDraftDigits + kDraftSuffix.size() &&
         name.starts_with(kDraftPrefix) && name.ends_with(kDraftSuffix) &&
         name.find_first_not_of("0123456789abcdef", kDraftPrefix.size()) ==
             name.size() - kDraftSuffix.size();
}

Result<RelPath> draft_path_beside(const RelPath& path) {
  static const std::string process = std::to_string(::getpid()) + std::to_string(wall_clock_ns());
  static std::atomic<uint64_t> count = 0;
  std::string name(kDraftPrefix);
  name.append(Digest::of(process + std::to_string(++count)).hex(), 0, kDraftDigits);
  return path.parent().child(name.append(kDraftSuffix));
}

void reclaim_draft(PinnedTree& tree, const RelPath& path) {
  const Result<UniqueFd> file = open_regular(tree, path);
  if (file && ::flock(file->get(), LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK) return;
  std::ignore = tree.unlink(path);
}

Result<UniqueFd> open_regular(const PinnedTree& tree, const RelPath& path) {
  UniqueFd file = TRY(tree.open_fd(path, O_RDONLY | O_NONBLOCK | O_NOCTTY));
  struct stat facts {};
  TRY(check_call(::fstat(file.get(), &facts), "stat"));
  if (!S_ISREG(facts.st_mode)) return Error{kRaced, "it is no longer a regular file"};
  return file;
}

Result<std::unique_ptr<Draft>> Draft::file_beside(PinnedTree& tree, const RelPath& target,
                                                  uint32_t mode) {
  RelPath path = TRY(draft_path_beside(target));
  UniqueFd file = TRY(tree.open_fd(path, O_WRONLY | O_CREAT | O_EXCL, mode | S_IRUSR));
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
  ends_in_hole_ = data.size() >= kLeastHole && data.find_first_not_of('\0') == data.npos;
  if (!ends_in_hole_) TRY(write_at(file_.get(), size_, data));
  hasher_.add(data);
  size_ += data.size();
  return {};
}

Result<Node> Draft::seal(const Node& wanted) {
  if (size_ != wanted.size || hasher_.digest() != wanted.digest)
    return Error{kRaced, "the bytes that came do not match their digest"};
  const int file = file_.get();
  if (ends_in_hole_) TRY(check_call(::ftruncate(file, static_cast<off_t>(size_)), "truncate"));
  // A filesystem may keep neither modes nor times. What it does keep is read back.
  const std::array times{timespec{0, UTIME_OMIT}, to_timespec(wanted.mtime_ns)};
  ::futimens(file, times.data());
  Attr attr = TRY(tree_.stat_fd(file));
  if ((attr.mode & kCarriedModeBits) != wanted.mode && ::fchmod(file, wanted.mode) == 0)
    attr = TRY(tree_.stat_fd(file));
  Node sealed = wanted;
  sealed.mode = attr.mode & kCarriedModeBits;
  sealed.mtime_ns = attr.mtime_ns;
  return sealed;
}

void Draft::close(bool replaces) {
  if (file_ && replaces) ::sync_file_range(file_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
  file_ = UniqueFd();
}

}  // namespace hermitfs::sync
