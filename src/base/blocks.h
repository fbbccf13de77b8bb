#pragma once

// Reading a file of any size in bounded memory.

#include <functional>
#include <string_view>

#include "base/digest.h"
#include "base/result.h"

namespace hermitfs {

using BlockSink = std::function<Status(std::string_view)>;
using HoleSink = std::function<Status(uint64_t length)>;

// Passes up to `length` bytes of `fd` to `on_block`, in order. With `on_hole`, the holes of a
// sparse file go there instead of being read. An InterruptScope ends it early.
Status for_each_block(int fd, uint64_t offset, uint64_t length, const BlockSink& on_block,
                      const HoleSink& on_hole = nullptr);

// A part of a file.
struct ByteRange {
  uint64_t offset = 0;
  uint64_t length = 0;
  HERMITFS_FIELDS(offset, length)
  uint64_t end() const { return offset + length; }
};

// The first range of data (not hole) between `offset` and `end`; an empty one at `end` if there is
// none. It moves the descriptor's position. On a filesystem without SEEK_DATA, all is data.
ByteRange next_data(int fd, uint64_t offset, uint64_t end);

Result<Digest> digest_file(int fd, uint64_t length);

}  // namespace hermitfs
