#pragma once

#include "base/digest.h"
#include "base/io.h"

namespace hermitfs::sync {

// Writes a new file from start to end. Its holes, and large pieces of zeros, take no disk space.
struct SparseWriter {
  static constexpr size_t kMinZerosToSkip = 64 << 10;

  UniqueFd fd;
  uint64_t size = 0;     // so far, with holes
  uint64_t written = 0;  // the end of the latest data

  Status write(std::string_view data) {
    size += data.size();
    if (data.empty() || (data.size() >= kMinZerosToSkip && is_all_zeros(data))) return {};
    written = size;
    return write_at(fd.get(), size - data.size(), data);
  }
  // Gives a file that ends in a hole its full size.
  Status finish() const {
    if (written == size) return {};
    return check_call(::ftruncate(fd.get(), static_cast<off_t>(size)), "truncate");
  }
};

}  // namespace hermitfs::sync
