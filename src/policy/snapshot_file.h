#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "tree/tree.h"

namespace hermitfs {

// A file whose reads come from one checked copy, so that nothing can change between the check and
// the use. Changes go to the real file, and the next read takes and checks a new copy.
class SnapshotFile final : public File {
 public:
  // Reads the real file, and returns the text to show.
  using Take = std::function<Result<std::string>(File&)>;

  SnapshotFile(std::unique_ptr<File> real, Take take)
      : real_(std::move(real)), take_(std::move(take)) {}

  Result<Attr> stat() override;
  Result<std::string> read(uint64_t offset, size_t size) override;
  Status write(uint64_t offset, std::string_view data) override;
  Status append(std::string_view data) override;
  Result<Attr> change(const AttrChange& change) override;
  Status allocate(int mode, uint64_t offset, uint64_t length) override;
  Status flush() override { return real_->flush(); }
  Status sync() override { return real_->sync(); }
  bool is_snapshot() const override { return true; }

 private:
  // Drops the copy. No read takes another until the lock is released.
  [[nodiscard]] std::unique_lock<std::mutex> changing();

  const std::unique_ptr<File> real_;
  const Take take_;
  std::mutex mutex_;  // guards copy_
  std::optional<std::string> copy_;
};

}  // namespace hermitfs
