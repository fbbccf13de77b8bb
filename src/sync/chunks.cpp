#include "sync/chunks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>

#include "base/blocks.h"

namespace hermitfs::sync {
namespace {

constexpr uint64_t kLeastAverage = 16 << 10;
// No chunk is under half the average, so a list is at most twice this long.
constexpr uint64_t kAverageChunksPerFile = 16384;

// Finds cuts with a gear hash, whose top bits depend on the last 64 bytes.
class Cutter {
 public:
  explicit Cutter(uint64_t average)
      : least_(average / 2), most_(average * 4), threshold_(UINT64_MAX / least_) {
    for (size_t byte = 0; byte < gears_.size(); ++byte)
      gears_[byte] = Digest::of(std::string(1, static_cast<char>(byte))).low;
  }

  void add(std::string_view bytes) {
    size_t start = 0;
    for (size_t at = 0; at < bytes.size(); ++at) {
      rolling_ = (rolling_ << 1) + gears_[static_cast<unsigned char>(bytes[at])];
      ++length_;
      if (length_ < least_ || (rolling_ > threshold_ && length_ < most_)) continue;
      hasher_.add(bytes.substr(start, at + 1 - start));
      start = at + 1;
      cut();
    }
    hasher_.add(bytes.substr(start));
  }

  Chunks finish() {
    if (length_ > 0) cut();
    return std::move(chunks_);
  }

 private:
  void cut() {
    chunks_.list.push_back({std::exchange(length_, 0), hasher_.digest()});
    hasher_ = Hasher();
  }

  const uint64_t least_;
  const uint64_t most_;
  const uint64_t threshold_;
  std::array<uint64_t, 256> gears_{};
  uint64_t rolling_ = 0;
  uint64_t length_ = 0;
  Hasher hasher_;
  Chunks chunks_;
};

bool adds_up_to(const Chunks& chunks, uint64_t size) {
  for (const Chunk& chunk : chunks.list) {
    if (chunk.length == 0 || chunk.length > size) return false;
    size -= chunk.length;
  }
  return size == 0;
}

bool continues(const Span& earlier, const Span& later) {
  if (!earlier.basis_offset || !later.basis_offset)
    return earlier.basis_offset == later.basis_offset;
  return *earlier.basis_offset + earlier.length == *later.basis_offset;
}

}  // namespace

uint64_t average_chunk_size(uint64_t file_size) {
  return std::max(kLeastAverage, std::bit_ceil(file_size / kAverageChunksPerFile));
}

Result<Chunks> chunk_file(int fd, uint64_t length, uint64_t average) {
  Cutter cutter(std::max(average, average_chunk_size(length)));
  TRY(for_each_block(fd, 0, length, [&](std::string_view block) {
    cutter.add(block);
    return Status();
  }));
  return cutter.finish();
}

std::vector<Span> plan_spans(const Chunks& basis, const Chunks& wanted, uint64_t size) {
  if (!adds_up_to(wanted, size)) return {{.length = size}};
  std::map<std::pair<Digest, uint64_t>, uint64_t> offsets;
  uint64_t offset = 0;
  for (const Chunk& chunk : basis.list) {
    offsets.try_emplace({chunk.digest, chunk.length}, offset);
    offset += chunk.length;
  }
  std::vector<Span> spans;
  for (const Chunk& chunk : wanted.list) {
    Span span{.length = chunk.length};
    if (const auto found = offsets.find({chunk.digest, chunk.length}); found != offsets.end())
      span.basis_offset = found->second;
    if (!spans.empty() && continues(spans.back(), span))
      spans.back().length += span.length;
    else
      spans.push_back(span);
  }
  return spans;
}

}  // namespace hermitfs::sync
