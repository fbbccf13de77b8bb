#pragma once

// Content-defined chunks: where a file is cut depends on the bytes near the cut alone, so an
// insertion changes one chunk and leaves the rest to be reused.

#include <cstdint>
#include <optional>
#include <vector>

#include "base/digest.h"
#include "base/rel_path.h"
#include "base/result.h"
#include "sync/node.h"

namespace hermitfs::sync {

class Content;

struct Chunk {
  uint64_t length = 0;
  Digest digest;
  bool is_hole = false;
  HERMITFS_FIELDS(length, digest, is_hole)
};

// Asks for the chunks and holes of a file's first `length` bytes.
struct ChunkQuery {
  RelPath path;
  uint64_t length = 0;
  uint64_t average = 0;        // of the chunks; with 0 the file is cut only at its holes
  std::optional<Node> prefix;  // a file that this one may begin with
  bool trims_zeros = false;    // in place of those two: one chunk, without the zeros at its end
  Digest digest;               // of the content that is meant, if that is known
  HERMITFS_FIELDS(path, length, average, prefix, trims_zeros, digest)
};

struct Chunks {
  std::vector<Chunk> list;
  // The file begins with the query's prefix. The list is then of the rest, cut only at its holes.
  bool has_prefix = false;
  HERMITFS_FIELDS(list, has_prefix)
};

// Cuts a stream of bytes with a gear hash, whose top bits depend on the last 64 bytes. A chunk is
// from half the average to four times as long. Each one is added to `chunks` once it is whole.
class Chunker {
 public:
  Chunker(uint64_t average, Chunks& chunks)
      : least_(average / 2), most_(average * 4), threshold_(UINT64_MAX / least_), chunks_(chunks) {}

  void add(std::string_view bytes);
  // Ends the current chunk here.
  void cut();

 private:
  std::optional<size_t> find_cut(std::string_view bytes);

  const uint64_t least_;
  const uint64_t most_;
  const uint64_t threshold_;
  Chunks& chunks_;
  uint64_t rolling_ = 0;
  uint64_t length_ = 0;
  Hasher hasher_;
};

// A range of a new file: a hole, bytes to reuse from the old file, or bytes to send.
struct Span {
  uint64_t length = 0;
  std::optional<uint64_t> basis_offset;  // where the old file has it, if it does
  bool is_hole = false;
  bool operator==(const Span&) const = default;
};

// A power of two that grows with the file, so that its list always fits one message.
uint64_t average_chunk_size(uint64_t file_size);
Result<Chunks> chunk_file(const Content& content, const ChunkQuery& query);

// How to build `wanted`, a file of `size` bytes, from the old file `basis`. If `wanted` does not
// add up to that size, the result is one span that reuses nothing.
std::vector<Span> plan_spans(const Chunks& basis, const Chunks& wanted, uint64_t size);

}  // namespace hermitfs::sync
