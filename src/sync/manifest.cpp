// The file is a line with the format's version, and then batches of entries, each an encoded record
// after a line with its length. Since format 2, a line with the checksum of all that ends it.

#include "sync/manifest.h"

#include <algorithm>
#include <charconv>

#include "base/atomic_file.h"
#include "base/codec.h"
#include "base/damage.h"
#include "base/io.h"
#include "base/text.h"

namespace hermitfs::sync {
namespace {

constexpr std::string_view kManifestMagic = "hermitfs seed manifest ";
constexpr char kManifestFormat = '2';

std::string checksum_line(std::string_view bytes) {
  return "end " + Digest::of(bytes).hex() + '\n';
}

// Takes batches off the front of `bytes`, for as long as there are any.
Result<Manifest> take_batches(std::string_view& bytes) {
  Manifest manifest;
  for (;;) {
    size_t size = 0;
    const auto [end, failure] = std::from_chars(bytes.begin(), bytes.end(), size);
    if (failure != std::errc() || end == bytes.end() || *end != '\n' ||
        size >= static_cast<size_t>(bytes.end() - end))
      return manifest;
    Manifest batch = TRY(decode<Manifest>({end + 1, size}));
    std::ranges::move(batch, std::back_inserter(manifest));
    bytes = {end + 1 + size, bytes.end()};
  }
}

}  // namespace

ManifestEntry ManifestEntry::of(RelPath path, const Node& node) {
  return {std::move(path), node.file_mode(), node.size,
          node.is_folder() ? Digest::of("") : node.digest};
}

Status store_manifest(const std::string& path, const Manifest& manifest) {
  std::string bytes = std::string(kManifestMagic) + kManifestFormat + '\n';
  for (auto first = manifest.begin(); first != manifest.end();) {
    const auto last = std::ranges::next(first, kManifestBatchSize, manifest.end());
    const std::string record = encode(Manifest{std::exchange(first, last), last});
    bytes.append(std::to_string(record.size()) + '\n').append(record);
  }
  return write_atomically(path, bytes.append(checksum_line(bytes)), AtomicFile::kDurable);
}

Result<Manifest> load_manifest(const std::string& path) {
  const Result<std::string> bytes = read_file(path, SIZE_MAX - 1);
  if (bytes.code() == ENOENT) return Manifest();
  const Error damaged{kDamaged, printable(path) + " is damaged"};
  const size_t header_size = kManifestMagic.size() + 2;
  if (!bytes || !bytes->starts_with(kManifestMagic) || bytes->size() < header_size) return damaged;
  const char format = (*bytes)[kManifestMagic.size()];
  if (format > kManifestFormat && format <= '9') return Manifest();
  if ((format != '1' && format != '2') || (*bytes)[header_size - 1] != '\n') return damaged;

  std::string_view rest = std::string_view(*bytes).substr(header_size);
  Result<Manifest> manifest = take_batches(rest);
  const std::string_view covered = std::string_view(*bytes).substr(0, bytes->size() - rest.size());
  const std::string ending = format == '1' ? "" : checksum_line(covered);
  if (!manifest || rest != ending || !std::ranges::is_sorted(*manifest, {}, &ManifestEntry::path))
    return damaged;
  return manifest;
}

}  // namespace hermitfs::sync
