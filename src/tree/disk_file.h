#pragma once

#include <array>
#include <string>

#include "base/unique_fd.h"
#include "tree/tree.h"

namespace hermitfs {

// The attributes of `name` in the folder `fd`, or of `fd` itself if `name` is empty.
Result<Attr> read_attr(int fd, const std::string& name, uint64_t root_device,
                       bool xattr_digest = false);

// For utimensat(2).
std::array<timespec, 2> times_of(const AttrChange& change);

// What PinnedTree::open() returns.
class DiskFile final : public File {
 public:
  DiskFile(UniqueFd fd, uint64_t root_device, bool xattr_digests)
      : fd_(std::move(fd)), root_device_(root_device), xattr_digests_(xattr_digests) {}

  Result<Attr> stat() override;
  Result<std::string> read(uint64_t offset, size_t size) override;
  Status write(uint64_t offset, std::string_view data) override;
  Status append(std::string_view data) override;
  Result<Attr> change(const AttrChange& change) override;
  Result<Xattrs> xattrs() override;
  Status allocate(int mode, uint64_t offset, uint64_t length) override;
  Result<uint64_t> seek(uint64_t offset, int whence) override;
  Status flush() override { return {}; }
  Status sync() override;
  int descriptor() const override { return fd_.get(); }

  // Keeps `hold` alive until this file is closed. See OpenOptions::held.
  void keep(std::shared_ptr<const UniqueFd> hold) { hold_ = std::move(hold); }

 private:
  UniqueFd fd_;
  uint64_t root_device_;
  bool xattr_digests_;
  std::shared_ptr<const UniqueFd> hold_;
};

}  // namespace hermitfs
