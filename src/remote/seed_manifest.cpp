#include "remote/seed_manifest.h"

#include <fcntl.h>

#include <charconv>

#include "base/codec.h"
#include "base/io.h"

namespace hermitfs {
namespace {

constexpr std::string_view kManifestHeader = "hermitfs seed manifest 1\n";

struct ManifestBatch {
  std::vector<ManifestEntry> entries;
  HERMITFS_FIELDS(entries)
};

}  // namespace

Result<ManifestWriter> ManifestWriter::create(const std::string& path) {
  auto file = TRY(PartialFile::create(path));
  TRY(write_all(file->fd(), kManifestHeader));
  return ManifestWriter(std::move(file));
}

Status ManifestWriter::add(const std::vector<Piece>& pieces) {
  std::vector<ManifestEntry> entries;
  for (const Piece& piece : pieces) {
    if (piece.offset == 0 && !piece.is_last()) hasher_.emplace();
    if (hasher_) hasher_->add(piece.data);
    if (!piece.is_last()) continue;
    entries.push_back(
        {piece.path, piece.mode, piece.size, hasher_ ? hasher_->digest() : Digest::of(piece.data)});
    hasher_.reset();
  }
  return add_entries(std::move(entries));
}

Status ManifestWriter::add_entries(std::vector<ManifestEntry> entries) {
  if (entries.empty()) return {};
  const std::string record = encode(ManifestBatch{std::move(entries)});
  return write_all(file_->fd(), std::to_string(record.size()) + '\n' + record);
}

ManifestReader::ManifestReader(const std::string& path) : offset_(kManifestHeader.size()) {
  UniqueFd fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  const auto header = read_at(fd.get(), 0, kManifestHeader.size());
  if (header && *header == kManifestHeader) fd_ = std::make_shared<UniqueFd>(std::move(fd));
}

const ManifestEntry* ManifestReader::peek() {
  while (next_ == batch_.size() && fd_)
    if (!read_batch()) fd_.reset();
  return next_ < batch_.size() ? &batch_[next_] : nullptr;
}

Status ManifestReader::read_batch() {
  const std::string line = TRY(read_at(fd_->get(), offset_, 16));
  size_t size = 0;
  const char* end = std::from_chars(line.data(), line.data() + line.size(), size).ptr;
  if (*end != '\n' || size > kMaxMessageSize) return Error{ENODATA, "no more batches"};
  offset_ += end + 1 - line.data();
  batch_ = TRY(decode<ManifestBatch>(TRY(read_at(fd_->get(), offset_, size)))).entries;
  offset_ += size;
  next_ = 0;
  return {};
}

}  // namespace hermitfs
