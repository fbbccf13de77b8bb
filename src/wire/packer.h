#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tree/ordered_walk.h"
#include "tree/pinned_tree.h"
#include "wire/parcel.h"

namespace hermitfs {

// Cuts a tree into pieces: its folders, regular files and symlinks, and nothing else.
class Packer {
 public:
  // Whether the receiver has the path that `first` begins. `digest` reads all of its data.
  using IsUnchanged =
      std::function<bool(const Piece& first, const std::function<Result<Digest>()>& digest)>;

  Packer(const PinnedTree& tree, OrderedWalk walk, IsUnchanged is_unchanged = nullptr)
      : tree_(tree), walk_(std::move(walk)), is_unchanged_(std::move(is_unchanged)) {}

  // About kPieceSize bytes; none at the end.
  std::vector<Piece> next();

 private:
  // The path's only piece. Nothing if it has vanished, cannot be carried, or is now in `file_`.
  std::optional<Piece> begin(OrderedWalk::Step step);
  Status open_file(Piece& first);
  Result<Digest> digest_of(const Piece& first);
  Piece read_on(size_t room);

  const PinnedTree& tree_;
  OrderedWalk walk_;
  IsUnchanged is_unchanged_;
  UniqueFd file_;  // open while more of `rest_` is to come
  Piece rest_;
  std::vector<ByteRange> holes_;  // those of `file_` that are still ahead, the nearest last
  uint64_t hashed_ = 0;           // since the last batch
};

// Why a piece has a `problem`, for a person.
Error unreadable(const Piece& piece);

}  // namespace hermitfs
