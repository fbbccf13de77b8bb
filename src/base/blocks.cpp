#include "base/blocks.h"

#include <unistd.h>

#include <algorithm>

#include "base/interrupt.h"
#include "base/io.h"

namespace hermitfs {
namespace {

constexpr uint64_t kBlockSize = 256 << 10;

Status for_each_block_or_hole(int fd, uint64_t offset, uint64_t length, const BlockSink& on_block,
                              const HoleSink& on_hole) {
  const off_t size = ::lseek(fd, 0, SEEK_END);
  TRY(check_call(size, "seek"));
  for (const uint64_t end = std::min<uint64_t>(offset + length, size); offset < end;) {
    const ByteRange data = next_data(fd, offset, end);
    if (data.offset > offset) TRY(on_hole(data.offset - offset));
    TRY(for_each_block(fd, data.offset, data.length, on_block));
    TRY(InterruptScope::check());
    offset = data.end();
  }
  return {};
}

}  // namespace

Status for_each_block(int fd, uint64_t offset, uint64_t length, const BlockSink& on_block,
                      const HoleSink& on_hole) {
  if (on_hole && length > kBlockSize)
    return for_each_block_or_hole(fd, offset, length, on_block, on_hole);
  while (length > 0) {
    const std::string block = TRY(read_at(fd, offset, std::min(length, kBlockSize)));
    if (block.empty()) break;
    TRY(on_block(block));
    offset += block.size();
    length -= block.size();
    if (length > 0) TRY(InterruptScope::check());
  }
  return {};
}

ByteRange next_data(int fd, uint64_t offset, uint64_t end) {
  if (offset >= end) return {end, 0};
  const off_t data = ::lseek(fd, static_cast<off_t>(offset), SEEK_DATA);
  if (data < 0) return errno == ENXIO ? ByteRange{end, 0} : ByteRange{offset, end - offset};
  const uint64_t first = std::min<uint64_t>(data, end);
  const off_t hole = ::lseek(fd, data, SEEK_HOLE);
  return {first, (hole <= data ? end : std::min<uint64_t>(hole, end)) - first};
}

Result<Digest> digest_file(int fd, uint64_t length) {
  if (length <= kBlockSize) return Digest::of(TRY(read_at(fd, 0, length)));
  Hasher hasher;
  TRY(for_each_block(
      fd, 0, length, [&](std::string_view block) { return hasher.add(block), Status(); },
      [&](uint64_t hole) { return hasher.add_zeros(hole), Status(); }));
  return hasher.digest();
}

}  // namespace hermitfs
