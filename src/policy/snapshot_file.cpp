#include "policy/snapshot_file.h"

namespace hermitfs {

Result<Attr> SnapshotFile::stat() {
  Attr attr = TRY(real_->stat());
  const std::lock_guard lock(mutex_);
  if (copy_) attr.size = copy_->size();
  attr.watched = false;  // this size is no other handle's
  return attr;
}

Result<std::string> SnapshotFile::read(uint64_t offset, size_t size) {
  const std::lock_guard lock(mutex_);
  if (!copy_) copy_ = TRY(take_(*real_));
  return copy_->substr(std::min<uint64_t>(offset, copy_->size()), size);
}

std::unique_lock<std::mutex> SnapshotFile::changing() {
  std::unique_lock lock(mutex_);
  copy_.reset();
  return lock;
}

Status SnapshotFile::write(uint64_t offset, std::string_view data) {
  const auto lock = changing();
  return real_->write(offset, data);
}

Status SnapshotFile::append(std::string_view data) {
  const auto lock = changing();
  return real_->append(data);
}

Result<Attr> SnapshotFile::change(const AttrChange& change) {
  if (!change.size) return real_->change(change);
  const auto lock = changing();
  return real_->change(change);
}

Status SnapshotFile::allocate(int mode, uint64_t offset, uint64_t length) {
  const auto lock = changing();
  return real_->allocate(mode, offset, length);
}

}  // namespace hermitfs
