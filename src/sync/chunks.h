#pragma once

// Content-defined chunks: where a file is cut depends on the bytes near the cut alone, so an
// insertion changes one chunk and leaves the rest to be reused.

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "base/digest.h"
#include "base/result.h"

namespace hermitfs::sync {

struct Chunk {
  uint64_t length = 0;
  Digest digest;
  HERMITFS_FIELDS(length, digest)
};

struct Chunks {
  std::vector<Chunk> list;
  HERMITFS_FIELDS(list)
};

// A stretch of a new file.
struct Span {
  uint64_t length = 0;
  std::optional<uint64_t> basis_offset;  // where the old file has it, if it does
  bool operator==(const Span&) const = default;
};

// A power of two that grows with the file, so that its list always fits one message.
uint64_t average_chunk_size(uint64_t file_size);
Result<Chunks> chunk_file(int fd, uint64_t length, uint64_t average);

// How to make `wanted`, a file of `size` bytes, given `basis`. Lists that make no sense give one
// span that reuses nothing.
std::vector<Span> plan_spans(const Chunks& basis, const Chunks& wanted, uint64_t size);

}  // namespace hermitfs::sync
