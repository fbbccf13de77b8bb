#pragma once

// Reading a file of any size in bounded memory.

#include <functional>
#include <string_view>

#include "base/digest.h"
#include "base/result.h"

namespace hermitfs {

using TakeBlock = std::function<Status(std::string_view)>;
using TakeHole = std::function<Status(uint64_t length)>;

// Hands on `length` bytes of `fd`, or as many as there are. With `take_hole`, holes go there in
// their turn, and are not read. It can be interrupted.
Status for_each_block(int fd, uint64_t offset, uint64_t length, const TakeBlock& take,
                      const TakeHole& take_hole = nullptr);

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
