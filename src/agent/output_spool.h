#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>

#include "base/result.h"
#include "wire/command_messages.h"

namespace hermitfs {

// The latest part of a command's output: both streams in the order written, addressed by one
// offset. It is in memory, so that a full disk cannot break a command.
class OutputSpool {
 public:
  static constexpr size_t kLimit = 8 << 20;

  struct Slice {
    uint64_t offset = 0;
    OutputStream stream{};
    std::string_view data;  // valid until the spool changes
  };

  // The offset that the next byte will get.
  uint64_t end() const { return end_; }
  // It still takes more. The caller stops reading, or trims it.
  bool is_full() const { return cost_ > kLimit; }

  void append(OutputStream stream, std::string_view data);
  // Up to `size` bytes of one stream, from `offset` or else from the oldest that is kept. Empty at
  // the end.
  Slice read(uint64_t offset, size_t size) const;
  // Drops what lies before `offset`.
  void drop_before(uint64_t offset);
  // Likewise, but only for as long as it is full.
  void trim_before(uint64_t offset);

  std::string save() const;
  static Result<OutputSpool> load(std::string_view saved);

 private:
  struct Piece {
    uint64_t offset = 0;
    OutputStream stream{};
    std::string data;
    HERMITFS_FIELDS(offset, stream, data)

    uint64_t end() const { return offset + data.size(); }
  };

  bool drop_oldest(uint64_t unless_past);

  std::deque<Piece> pieces_;
  uint64_t end_ = 0;
  size_t cost_ = 0;
};

}  // namespace hermitfs
