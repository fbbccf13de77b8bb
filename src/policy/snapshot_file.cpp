#include "policy/snapshot_file.h"

namespace hermitfs {

Result<Attr> SnapshotFile::stat() {
  Attr attr = TRY(real_->stat());
  const Lock lock(mutex_);
  if (copy_) attr.size = copy_->size();
  attr.watched = false;  // the kernel must not cache a size that holds for this handle alone
  return attr;
}

Result<std::string> SnapshotFile::read(uint64_t offset, size_t size) {
  const Lock lock(mutex_);
  if (!copy_) copy_ = TRY(load_(*real_));
  return copy_->substr(std::min<uint64_t>(offset, copy_->size()), size);
}

Status SnapshotFile::write(uint64_t offset, std::string_view data) {
  return changing([&] { return real_->write(offset, data); });
}

Status SnapshotFile::append(std::string_view data) {
  return changing([&] { return real_->append(data); });
}

Result<Attr> SnapshotFile::change(const AttrChange& change) {
  if (!change.size) return real_->change(change);
  return changing([&] { return real_->change(change); });
}

Status SnapshotFile::allocate(int mode, uint64_t offset, uint64_t length) {
  return changing([&] { return real_->allocate(mode, offset, length); });
}

}  // namespace hermitfs
