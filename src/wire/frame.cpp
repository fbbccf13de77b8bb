#include "wire/frame.h"

#include <sys/uio.h>
#include <unistd.h>
#include <zstd.h>

#include <array>
#include <bit>
#include <cstring>
#include <mutex>

namespace hermitfs {
namespace {

struct RawHeader {
  uint32_t size;
  Method method;
  FrameHeader::Kind kind;
  uint8_t compressed;
  uint64_t id;
  uint64_t serial;
};
static_assert(sizeof(RawHeader) == 24 && std::endian::native == std::endian::little);

constexpr size_t kMinSizeToCompress = 512;
constexpr size_t kReadSize = 64 << 10;

Error oversized() { return {EPROTO, "a message is larger than the limit of 2 MiB"}; }

// One context for all threads: each would cost half a megabyte.
std::string compress_payload(std::string_view payload) {
  static std::mutex mutex;
  static ZSTD_CCtx* const kContext = ZSTD_createCCtx();
  std::string packed(ZSTD_compressBound(payload.size()), '\0');
  const std::lock_guard lock(mutex);
  const size_t size =
      ZSTD_compressCCtx(kContext, packed.data(), packed.size(), payload.data(), payload.size(), 1);
  packed.resize(ZSTD_isError(size) != 0 ? 0 : size);
  return packed;
}

}  // namespace

FrameBody FrameBody::pack(std::string payload, bool compress) {
  if (compress && payload.size() >= kMinSizeToCompress) {
    std::string packed = compress_payload(payload);
    if (!packed.empty() && packed.size() < payload.size() - payload.size() / 16)
      return {std::make_shared<const std::string>(std::move(packed)), true};
  }
  return {std::make_shared<const std::string>(std::move(payload)), false};
}

Result<size_t> FrameReader::fill(int fd) {
  if (start_ == end_) start_ = end_ = 0;
  if (buffer_.size() - end_ < kReadSize) {
    std::memmove(buffer_.data(), &buffer_[start_], end_ - start_);
    end_ -= std::exchange(start_, 0);
    buffer_.resize(std::max(buffer_.size(), end_ + 2 * kReadSize));
  }
  const ssize_t got = ::read(fd, &buffer_[end_], buffer_.size() - end_);
  if (got < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  if (got <= 0) return Error{ECONNRESET, "the connection closed"};
  end_ += got;
  return got;
}

Result<std::optional<Frame>> FrameReader::next() {
  RawHeader raw{};
  if (end_ - start_ < sizeof raw) return std::nullopt;
  std::memcpy(&raw, &buffer_[start_], sizeof raw);
  if (raw.size > kMaxMessageSize) return oversized();
  if (raw.kind < Frame::Kind::kRequest || raw.kind > Frame::Kind::kEvent)
    return Error{EPROTO, "a message is of no known kind"};
  if (end_ - start_ < sizeof raw + raw.size) return std::nullopt;

  std::string_view body = std::string_view(buffer_).substr(start_ + sizeof raw, raw.size);
  start_ += sizeof raw + raw.size;
  if (raw.compressed != 0) body = TRY(decompress(body));
  return Frame{{raw.kind, raw.method, raw.id, raw.serial}, body};
}

Result<std::string_view> FrameReader::decompress(std::string_view body) {
  // Both of zstd's codes for "no size" are huge numbers.
  const uint64_t size = ZSTD_getFrameContentSize(body.data(), body.size());
  if (size > kMaxMessageSize) return oversized();
  if (decompressed_.size() < size) decompressed_.resize(size);
  if (!decompressor_) decompressor_.reset(ZSTD_createDCtx(), ZSTD_freeDCtx);
  if (ZSTD_decompressDCtx(decompressor_.get(), decompressed_.data(), size, body.data(),
                          body.size()) != size)
    return Error{EPROTO, "a compressed message is damaged"};
  return std::string_view(decompressed_).substr(0, size);
}

void FrameWriter::push(const FrameHeader& header, const FrameBody& body) {
  const RawHeader raw{static_cast<uint32_t>(body.bytes->size()),
                      header.method,
                      header.kind,
                      body.compressed,
                      header.id,
                      header.serial};
  buffers_.push_back(
      std::make_shared<const std::string>(reinterpret_cast<const char*>(&raw), sizeof raw));
  if (!body.bytes->empty()) buffers_.push_back(body.bytes);
  queued_ += sizeof raw + body.bytes->size();
  pushed_ += sizeof raw + body.bytes->size();
}

Result<size_t> FrameWriter::flush(int fd) {
  const size_t before = queued_;
  while (!buffers_.empty()) {
    std::array<iovec, 64> parts{};
    const size_t count = std::min(parts.size(), buffers_.size());
    for (size_t i = 0, skip = written_; i < count; ++i, skip = 0)
      parts[i] = {const_cast<char*>(buffers_[i]->data()) + skip, buffers_[i]->size() - skip};
    const ssize_t sent = TEMP_FAILURE_RETRY(::writev(fd, parts.data(), static_cast<int>(count)));
    if (sent < 0 && errno == EAGAIN) break;
    if (sent < 0) return Error{ECONNRESET, "the connection closed"};
    queued_ -= sent;
    written_ += sent;
    for (; !buffers_.empty() && written_ >= buffers_.front()->size(); buffers_.pop_front())
      written_ -= buffers_.front()->size();
  }
  return before - queued_;
}

}  // namespace hermitfs
