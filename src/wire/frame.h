#pragma once

// A frame is a 24-byte little-endian header and a body:
//   body size (4), method (2), kind (1), compressed (1), request id (8), serial (8)
// A compressed body is one zstd frame that states its content size.

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/result.h"
#include "wire/protocol.h"

struct ZSTD_DCtx_s;

namespace hermitfs {

struct FrameHeader {
  enum class Kind : uint8_t { kRequest = 1, kReply, kFailure, kEvent };
  Kind kind = Kind::kRequest;
  Method method = 0;
  uint64_t id = 0;      // pairs a reply with its request
  uint64_t serial = 0;  // numbers the Delivery::kOnce requests, from 1
};

struct Frame : FrameHeader {
  std::string_view payload;
};

// A payload, compressed if that pays. Copies share the bytes, so it is cheap to send again.
struct FrameBody {
  static FrameBody pack(std::string payload, bool compress);

  std::shared_ptr<const std::string> bytes;
  bool compressed = false;
};

// Parses frames from an untrusted stream. It holds at most two messages' worth of memory.
class FrameReader {
 public:
  // Reads what a non-blocking `fd` has, and returns how much that was. ECONNRESET at its end.
  Result<size_t> fill(int fd);
  // Nothing until a whole frame is there. The payload is valid until the next call of either.
  Result<std::optional<Frame>> next();

 private:
  Result<std::string_view> decompress(std::string_view body);

  std::string buffer_;
  size_t start_ = 0;
  size_t end_ = 0;
  std::string decompressed_;
  std::shared_ptr<ZSTD_DCtx_s> decompressor_;  // from the first compressed frame on
};

// Queues frames for a non-blocking descriptor.
class FrameWriter {
 public:
  void push(const FrameHeader& header, const FrameBody& body);
  // Writes what `fd` takes, and returns how much that was.
  Result<size_t> flush(int fd);
  size_t queued() const { return queued_; }
  // Total bytes since the start.
  uint64_t pushed() const { return pushed_; }
  uint64_t flushed() const { return pushed_ - queued_; }

 private:
  std::deque<std::shared_ptr<const std::string>> buffers_;
  size_t written_ = 0;  // of the first buffer
  size_t queued_ = 0;
  uint64_t pushed_ = 0;
};

}  // namespace hermitfs
