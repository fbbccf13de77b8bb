#include "sync/chunks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>

#include "base/interrupt.h"
#include "sync/content.h"

namespace hermitfs::sync {
namespace {

constexpr uint64_t kMinAverage = 16 << 10;
// No chunk is under half the average, so a list is at most twice this long.
constexpr uint64_t kAverageChunksPerFile = 16384;
// In a long list, a hole of less than this many chunks is read as zeros. That bounds the list.
constexpr uint64_t kMinHoleInChunks = 4;
constexpr uint64_t kGearWindow = 64;

const std::array<uint64_t, 256>& gears() {
  static const auto kGears = [] {
    std::array<uint64_t, 256> table{};
    for (size_t byte = 0; byte < table.size(); ++byte)
      table[byte] = Digest::of(std::string(1, static_cast<char>(byte))).low;
    return table;
  }();
  return kGears;
}

// The first hole of at least `least` bytes from `offset` on; an empty one at `end` if there is
// none.
Result<ByteRange> next_hole(const Content& content, uint64_t offset, uint64_t end, uint64_t least) {
  while (offset < end) {
    const ByteRange data = content.next_data(offset, end);
    if (data.offset - offset >= least) return ByteRange{offset, data.offset - offset};
    offset = data.end();
    TRY(InterruptScope::check());
  }
  return ByteRange{end, 0};
}

Result<bool> begins_with(const Content& content, const Node& prefix) {
  Hasher hasher;
  TRY(content.add_to(hasher, 0, prefix.size));
  return hasher.digest() == prefix.digest;
}

Result<Chunk> without_final_zeros(const Content& content, uint64_t length) {
  uint64_t offset = 0;
  uint64_t end = 0;
  const auto take = [&](std::string_view block) {
    if (!is_all_zeros(block)) end = offset + block.find_last_not_of('\0') + 1;
    return offset += block.size(), Status();
  };
  TRY(content.for_each(0, length, take, [&](uint64_t hole) { return offset += hole, Status(); }));
  Hasher hasher;
  TRY(content.add_to(hasher, 0, end));
  return Chunk{end, hasher.digest()};
}

bool adds_up_to(const Chunks& chunks, uint64_t size) {
  for (const Chunk& chunk : chunks.list) {
    if (chunk.length == 0 || chunk.length > size) return false;
    size -= chunk.length;
  }
  return size == 0;
}

bool continues(const Span& earlier, const Span& later) {
  if (earlier.is_hole != later.is_hole) return false;
  if (!earlier.basis_offset || !later.basis_offset)
    return earlier.basis_offset == later.basis_offset;
  return *earlier.basis_offset + earlier.length == *later.basis_offset;
}

}  // namespace

void Chunker::add(std::string_view bytes) {
  while (!bytes.empty()) {
    const std::optional<size_t> end = find_cut(bytes);
    const std::string_view part = bytes.substr(0, end.value_or(bytes.size()));
    hasher_.add(part);
    length_ += part.size();
    bytes.remove_prefix(part.size());
    if (end) cut();
  }
}

void Chunker::cut() {
  if (length_ == 0) return;
  chunks_.list.push_back({std::exchange(length_, 0), hasher_.digest()});
  hasher_ = Hasher();
}

// How many of `bytes` complete the current chunk, if they do.
std::optional<size_t> Chunker::find_cut(std::string_view bytes) {
  const auto missing_to = [this](uint64_t length) { return length - std::min(length, length_); };
  const size_t least = missing_to(least_);
  const size_t most = missing_to(most_);
  const size_t end = std::min(bytes.size(), most);
  const uint64_t* const table = gears().data();
  uint64_t rolling = rolling_;
  for (size_t at = missing_to(least_ - kGearWindow); at < end;) {
    rolling = (rolling << 1) + table[static_cast<unsigned char>(bytes[at++])];
    if (rolling <= threshold_ && at >= least) return at;
  }
  rolling_ = rolling;
  return end == most ? std::optional(end) : std::nullopt;
}

uint64_t average_chunk_size(uint64_t file_size) {
  return std::max(kMinAverage, std::bit_ceil(file_size / kAverageChunksPerFile));
}

Result<Chunks> chunk_file(const Content& content, const ChunkQuery& query) {
  if (query.trims_zeros) return Chunks{{TRY(without_final_zeros(content, query.length))}};
  Chunks chunks{.has_prefix = query.prefix && TRY(begins_with(content, *query.prefix))};
  const uint64_t average = std::max(query.average, average_chunk_size(query.length));
  Chunker chunker(average, chunks);
  const auto take = [&](std::string_view block) { return chunker.add(block), Status(); };
  for (uint64_t offset = chunks.has_prefix ? query.prefix->size : 0; offset < query.length;) {
    const bool has_room = query.average == 0 && chunks.list.size() < kAverageChunksPerFile;
    const uint64_t least_hole = has_room ? kMinAverage : kMinHoleInChunks * average;
    const ByteRange hole = TRY(next_hole(content, offset, query.length, least_hole));
    if (query.average != 0 && !chunks.has_prefix)
      TRY(content.for_each(offset, hole.offset - offset, take, nullptr));
    else if (hole.offset > offset)
      chunks.list.push_back({.length = hole.offset - offset});
    chunker.cut();
    if (hole.length > 0) chunks.list.push_back({.length = hole.length, .is_hole = true});
    offset = hole.end();
  }
  return chunks;
}

std::vector<Span> plan_spans(const Chunks& basis, const Chunks& wanted, uint64_t size) {
  if (!adds_up_to(wanted, size)) return {{.length = size}};
  std::map<std::pair<Digest, uint64_t>, uint64_t> offsets;
  uint64_t offset = 0;
  for (const Chunk& chunk : basis.list) {
    if (!chunk.is_hole) offsets.try_emplace({chunk.digest, chunk.length}, offset);
    offset += chunk.length;
  }
  std::vector<Span> spans;
  for (const Chunk& chunk : wanted.list) {
    Span span{.length = chunk.length, .is_hole = chunk.is_hole};
    const auto found = offsets.find({chunk.digest, chunk.length});
    if (!chunk.is_hole && found != offsets.end()) span.basis_offset = found->second;
    if (!spans.empty() && continues(spans.back(), span))
      spans.back().length += span.length;
    else
      spans.push_back(span);
  }
  return spans;
}

}  // namespace hermitfs::sync
