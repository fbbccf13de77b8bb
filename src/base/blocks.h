#pragma once

// Reading a file of any size in bounded memory.

#include <functional>
#include <string_view>

#include "base/digest.h"
#include "base/result.h"

namespace hermitfs {

// Hands on `length` bytes of `fd`, or as many as there are. It can be interrupted.
Status for_each_block(int fd, uint64_t offset, uint64_t length,
                      const std::function<Status(std::string_view)>& take);

// A part of a file.
struct ByteRange {
  uint64_t offset = 0;
  uint64_t length = 0;
  HERMITFS_FIELDS(offset, length)
  uint64_t end() const { return offset + length; }
};

// The first stretch of `fd` from `offset` up to `end` that is not a hole; an empty one at `end` if
// there is none. It moves the descriptor's position. Where holes cannot be told, all is data.
ByteRange next_data(int fd, uint64_t offset, uint64_t end);

Result<Digest> digest_file(int fd, uint64_t length);

}  // namespace hermitfs
