#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "remote/partial_file.h"
#include "remote/rescue.h"

struct archive;

namespace hermitfs {

// A tar.zst being written, within the bounds of its options. Nothing in it has an owner, a set-id
// bit or write permission for others.
class RescueArchive {
 public:
  struct Member {
    std::string name;
    uint32_t mode = 0;  // of a folder, a regular file or a symlink
    int64_t mtime_ns = 0;
    uint64_t size = 0;  // of a file; zeros make up for what is never written
    std::string target;
  };

  static Result<std::unique_ptr<RescueArchive>> create(const RescueOptions& options);
  RescueArchive(const RescueArchive&) = delete;
  RescueArchive& operator=(const RescueArchive&) = delete;
  ~RescueArchive();

  Status begin(const Member& member);
  Status write(std::string_view data);
  // Returns its size, once it is on the disk under its name.
  Result<uint64_t> publish();

 private:
  explicit RescueArchive(const RescueOptions& options) : options_(options) {}
  Status check(long returned) const;
  Status store(std::string_view compressed);

  const RescueOptions& options_;
  std::unique_ptr<PartialFile> file_;
  archive* archive_ = nullptr;
  Status stored_;  // why libarchive's last write failed
  uint64_t content_ = 0;
  uint64_t size_ = 0;
};

}  // namespace hermitfs
