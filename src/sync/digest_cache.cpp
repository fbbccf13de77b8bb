#include "sync/digest_cache.h"

#include <algorithm>
#include <array>
#include <span>

#include "base/atomic_file.h"
#include "base/clock.h"
#include "base/io.h"

namespace hermitfs::sync {
namespace {

constexpr size_t kMaxCacheBytes = size_t{1} << 30;

template <class T>
std::string_view bytes_of(const T& items) {
  return {reinterpret_cast<const char*>(items.data()), std::span(items).size_bytes()};
}

Digest cache_key(const FileId& id, const Stamp& stamp) {
  const auto bits = [](int64_t time) { return static_cast<uint64_t>(time); };
  return Digest::of(bytes_of(std::array{id.device, id.inode, bits(id.birth_ns), stamp.size,
                                        bits(stamp.mtime_ns), bits(stamp.ctime_ns)}));
}

std::string cache_header(std::string_view body) {
  return "hermitfs digests 2 " + Digest::of(body).hex() + '\n';
}

}  // namespace

DigestCache DigestCache::load(const std::string& path, const std::string& boot) {
  DigestCache cache;
  const Result<std::string> file = read_file(path, kMaxCacheBytes);
  if (!file) return cache;
  const std::string_view body = std::string_view(*file).substr(file->find('\n') + 1);
  if (!file->starts_with(cache_header(body))) return cache;
  cache.slots_.resize(body.size() / sizeof(Slot));
  body.copy(reinterpret_cast<char*>(cache.slots_.data()), cache.slots_.size() * sizeof(Slot));
  if (cache.slots_.empty()) return cache;
  const Slot saved = cache.slots_.back();
  cache.slots_.pop_back();
  if (saved.key != Digest::of(boot))
    cache.trusted_until_ns_ = static_cast<int64_t>(saved.content.low) - kWritebackTime.count();
  return cache;
}

Status DigestCache::save(const std::string& path, const std::string& boot) {
  std::ranges::sort(slots_, {}, &Slot::key);
  // The last slot says when it was saved.
  slots_.push_back({Digest::of(boot), {.low = static_cast<uint64_t>(wall_clock_ns())}});
  const std::string_view body = bytes_of(slots_);
  const auto file = TRY(AtomicFile::create(path));
  TRY(write_all(file->fd(), cache_header(body)));
  TRY(write_all(file->fd(), body));
  return file->publish(AtomicFile::kVolatile);
}

void DigestCache::add(const FileId& id, const Stamp& stamp, const Digest& digest) {
  // Untouched capacity costs no memory, while the buffers that doubling leaves behind do.
  if (slots_.size() == slots_.capacity()) slots_.reserve(8 * std::max<size_t>(slots_.size(), 1));
  slots_.push_back({cache_key(id, stamp), digest});
}

std::optional<Digest> DigestCache::find(const FileId& id, const Stamp& stamp) const {
  if (slots_.empty() || stamp.ctime_ns > trusted_until_ns_) return std::nullopt;
  const Digest key = cache_key(id, stamp);
  const auto slot = std::ranges::lower_bound(slots_, key, {}, &Slot::key);
  if (slot == slots_.end() || slot->key != key) return std::nullopt;
  return slot->content;
}

}  // namespace hermitfs::sync
