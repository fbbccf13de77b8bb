#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/mutex.h"
#include "tree/tree.h"

namespace hermitfs {

// A file whose reads come from one checked copy, so that nothing can change between the check and
// the use. Changes go to the real file, and the next read takes and checks a new copy.
class SnapshotFile final : public File {
 public:
  // Reads and checks the real file, and returns the text to serve.
  using Loader = std::function<Result<std::string>(File&)>;

  SnapshotFile(std::unique_ptr<File> real, Loader load)
      : real_(std::move(real)), load_(std::move(load)) {}

  Result<Attr> stat() override {
    Attr attr = TRY(real_->stat());
    const Lock lock(mutex_);
    if (copy_) attr.size = copy_->size();
    attr.watched = false;  // the kernel must not cache a size that holds for this handle alone
    return attr;
  }

  Result<std::string> read(uint64_t offset, size_t size) override {
    const Lock lock(mutex_);
    if (!copy_) copy_ = TRY(load_(*real_));
    return copy_->substr(std::min<uint64_t>(offset, copy_->size()), size);
  }

  Status write(uint64_t offset, std::string_view data) override {
    return changing([&] { return real_->write(offset, data); });
  }

  Status append(std::string_view data) override {
    return changing([&] { return real_->append(data); });
  }

  Result<Attr> change(const AttrChange& change) override {
    if (!change.size) return real_->change(change);
    return changing([&] { return real_->change(change); });
  }

  Status allocate(int mode, uint64_t offset, uint64_t length) override {
    return changing([&] { return real_->allocate(mode, offset, length); });
  }

  Result<Xattrs> xattrs() override { return real_->xattrs(); }
  Status flush() override { return real_->flush(); }
  Status sync() override { return real_->sync(); }
  bool is_snapshot() const override { return true; }

 private:
  // Drops the copy and calls `change`. No read makes a new copy in between.
  template <class Change>
  std::invoke_result_t<Change> changing(const Change& change) {
    const Lock lock(mutex_);
    copy_.reset();
    return change();
  }

  const std::unique_ptr<File> real_;
  const Loader load_;
  Mutex mutex_;
  std::optional<std::string> copy_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs
