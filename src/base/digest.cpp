#include "base/digest.h"

#include <xxhash.h>

#include <algorithm>
#include <array>

#include "base/text.h"

namespace hermitfs {
namespace {

// Stored digests depend on these two.
constexpr uint64_t kPlainBytes = 64 << 20;
constexpr uint64_t kZeroBlock = 64 << 10;

std::string_view zeros(size_t count) {
  static const std::string kBlock(kZeroBlock, '\0');
  return std::string_view(kBlock).substr(0, count);
}

// Both CPUs that hermitfs runs on are little-endian.
Digest mix(const Digest& digest, uint64_t first, uint64_t second) {
  const std::array words{digest.high, digest.low, first, second};
  return Digest::of({reinterpret_cast<const char*>(words.data()), sizeof words});
}

}  // namespace

Digest Digest::of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.high64, hash.low64};
}

std::string Digest::hex() const {
  XXH128_canonical_t bytes;
  XXH128_canonicalFromHash(&bytes, {low, high});
  return to_hex({reinterpret_cast<const char*>(bytes.digest), sizeof bytes.digest});
}

Hasher::Hasher() : state_(XXH3_createState(), XXH3_freeState) { XXH3_128bits_reset(state_.get()); }

void Hasher::add(std::string_view bytes) {
  while (!bytes.empty()) {
    const std::string_view piece = bytes.substr(
        0, size_ < kPlainBytes ? kPlainBytes - size_ : kZeroBlock - size_ % kZeroBlock);
    if (may_skip_zeros() && is_all_zeros(piece)) {
      zeros_ += piece.size();
    } else {
      if (zeros_ > 0) end_zeros();
      hash(piece);
    }
    size_ += piece.size();
    bytes.remove_prefix(piece.size());
  }
}

void Hasher::add_zeros(uint64_t count) {
  while (count > 0 && !may_skip_zeros()) {
    const std::string_view piece = zeros(std::min(count, kZeroBlock - size_ % kZeroBlock));
    add(piece);
    count -= piece.size();
  }
  zeros_ += count;
  size_ += count;
}

Digest Hasher::digest() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  const Digest hashed{hash.high64, hash.low64};
  if (zeros_ == 0 && skipped_ == Digest()) return hashed;
  return mix(mix(hashed, skipped_.high, skipped_.low), size_, zeros_);
}

void Hasher::hash(std::string_view bytes) {
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
}

// True while the current block has had nothing but zeros.
bool Hasher::may_skip_zeros() const {
  return size_ >= kPlainBytes && (zeros_ > 0 || size_ % kZeroBlock == 0);
}

// The current block holds data after all, so its own zeros are hashed.
void Hasher::end_zeros() {
  const uint64_t in_block = size_ % kZeroBlock;
  if (zeros_ > in_block) skipped_ = mix(skipped_, size_ - zeros_, zeros_ - in_block);
  hash(zeros(in_block));
  zeros_ = 0;
}

bool is_all_zeros(std::string_view bytes) {
  return bytes.empty() || (bytes.front() == '\0' && bytes.starts_with(bytes.substr(1)));
}

}  // namespace hermitfs
