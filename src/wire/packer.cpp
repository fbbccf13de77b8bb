#include "wire/packer.h"

#include <fcntl.h>

#include <algorithm>

#include "base/blocks.h"
#include "base/io.h"
#include "base/text.h"

namespace hermitfs {
namespace {

// The list must fit in a message. Of a file that has more, the longest are kept.
constexpr size_t kMaxHoles = 16384;

// See Piece::holes.
std::vector<ByteRange> find_holes(int fd, uint64_t size) {
  std::vector<ByteRange> holes;
  for (uint64_t offset = 1; offset < size;) {
    const ByteRange data = next_data(fd, offset, size);
    const uint64_t start = (offset + kHoleAlignment - 1) / kHoleAlignment * kHoleAlignment;
    const uint64_t end = std::min(data.offset, size - 1) / kHoleAlignment * kHoleAlignment;
    if (start < end) holes.push_back({start, end - start});
    offset = data.end();
  }
  if (holes.size() > kMaxHoles) {
    std::ranges::stable_sort(holes, std::greater(), &ByteRange::length);
    holes.resize(kMaxHoles);
    std::ranges::sort(holes, {}, &ByteRange::offset);
  }
  return holes;
}

}  // namespace

std::vector<Piece> Packer::next() {
  // Unchanged files weigh little, so the time spent on them needs a bound of its own.
  constexpr uint64_t kMaxHashed = 256 << 20;
  constexpr size_t kPieceOverhead = 32;
  std::vector<Piece> batch;
  size_t used = 0;
  hashed_ = 0;
  while (used < kPieceSize && (batch.empty() || hashed_ < kMaxHashed)) {
    if (file_) {
      batch.push_back(read_on(kPieceSize - used));
    } else if (auto step = walk_.next(); !step) {
      break;
    } else if (auto whole = begin(std::move(*step))) {
      batch.push_back(std::move(*whole));
    } else {
      continue;
    }
    const Piece& added = batch.back();
    used += kPieceOverhead * (1 + added.holes.size()) + added.path.str().size() + added.data.size();
  }
  return batch;
}

std::optional<Piece> Packer::begin(OrderedWalk::Step step) {
  const Attr& attr = step.attr;
  if (!attr.is_file() && !attr.is_folder() && !attr.is_symlink()) return {};
  Piece first{.path = std::move(step.path),
              .mode = attr.mode & ~(S_ISUID | S_ISGID),
              .mtime_ns = attr.mtime_ns,
              .size = attr.target.size(),
              .data = attr.target,
              .problem = step.problem};
  if (attr.is_file() && first.problem == 0) first.problem = open_file(first).code();
  if (first.problem == ENOENT) return {};

  if (first.problem == 0 && is_unchanged_ &&
      is_unchanged_(first, [&] { return digest_of(first); })) {
    first.unchanged = true;
    first.data.clear();
    file_ = {};
  }
  if (!file_) return first;
  if (attr.blocks * S_BLKSIZE < attr.size) first.holes = find_holes(file_.get(), first.size);
  holes_.assign(first.holes.rbegin(), first.holes.rend());
  rest_ = std::move(first);
  return {};
}

// The size is taken anew: the name may lead to another file than when its folder was listed.
Status Packer::open_file(Piece& first) {
  UniqueFd file = TRY(tree_.open_fd(first.path, O_RDONLY | O_NONBLOCK));
  const Attr attr = TRY(tree_.stat_fd(file.get()));
  if (!attr.is_file()) return os_error("open", EAGAIN);
  first.size = attr.size;
  first.mtime_ns = attr.mtime_ns;
  file_ = std::move(file);
  return {};
}

Result<Digest> Packer::digest_of(const Piece& first) {
  if (!file_) return Digest::of(first.data);
  hashed_ += first.size;
  return digest_file(file_.get(), first.size);
}

Piece Packer::read_on(size_t room) {
  Piece piece = rest_;
  rest_.holes.clear();
  const uint64_t end = holes_.empty() ? piece.size : holes_.back().offset;
  const size_t wanted = std::min<uint64_t>(room, end - piece.offset);
  auto data = read_at(file_.get(), piece.offset, wanted);
  if (!data)
    piece.problem = data.code();
  else if (data->size() < wanted)
    piece.problem = EAGAIN;  // it has shrunk meanwhile
  else
    piece.data = std::move(*data);
  rest_.offset += wanted;
  if (rest_.offset == end && !holes_.empty()) {
    rest_.offset = holes_.back().end();
    holes_.pop_back();
  }
  if (piece.is_last()) file_ = {};
  return piece;
}

Error unreadable(const Piece& piece) {
  const std::string what = "cannot read " + printable(piece.path.str());
  if (piece.problem == EAGAIN) return {EAGAIN, what + ": it changed while it was being read"};
  return os_error(what, piece.problem);
}

}  // namespace hermitfs
