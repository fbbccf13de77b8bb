#include "agent/output_spool.h"

#include <algorithm>
#include <vector>

#include "base/codec.h"

namespace hermitfs {
namespace {

// A piece counts for this much more than its size, which bounds their number too.
constexpr size_t kSpoolPieceCost = 256;
static_assert(OutputSpool::kLimit / kSpoolPieceCost <= kMaxRecordItems / 2);
// Small writes to one stream are joined up to this size.
constexpr size_t kJoinedPieceSize = 16 << 10;

}  // namespace

void OutputSpool::append(OutputStream stream, std::string_view data) {
  if (data.empty()) return;
  if (pieces_.empty() || pieces_.back().stream != stream ||
      pieces_.back().data.size() + data.size() > kJoinedPieceSize) {
    pieces_.push_back({end_, stream, {}});
    cost_ += kSpoolPieceCost;
  }
  pieces_.back().data += data;
  cost_ += data.size();
  end_ += data.size();
}

OutputSpool::Slice OutputSpool::read(uint64_t offset, size_t size) const {
  const auto piece = std::ranges::upper_bound(pieces_, offset, {}, &Piece::end);
  if (piece == pieces_.end()) return {.offset = end_};
  offset = std::max(offset, piece->offset);
  return {offset, piece->stream,
          std::string_view(piece->data).substr(offset - piece->offset, size)};
}

bool OutputSpool::drop_oldest(uint64_t unless_past) {
  if (pieces_.empty() || pieces_.front().end() > unless_past) return false;
  cost_ -= pieces_.front().data.size() + kSpoolPieceCost;
  pieces_.pop_front();
  return true;
}

void OutputSpool::drop_before(uint64_t offset) {
  while (drop_oldest(offset)) continue;
}

void OutputSpool::trim_before(uint64_t offset) {
  while (is_full() && drop_oldest(offset)) continue;
}

std::string OutputSpool::save() const {
  return encode(std::vector<Piece>(pieces_.begin(), pieces_.end()));
}

Result<OutputSpool> OutputSpool::load(std::string_view saved) {
  OutputSpool spool;
  const std::vector<Piece> pieces = TRY(decode<std::vector<Piece>>(saved));
  if (!pieces.empty()) spool.end_ = pieces.front().offset;
  for (const Piece& piece : pieces) spool.append(piece.stream, piece.data);
  return spool;
}

}  // namespace hermitfs
