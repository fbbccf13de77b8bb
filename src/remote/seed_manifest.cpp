#include "remote/seed_manifest.h"

#include <fcntl.h>

#include <charconv>

#include "base/blocks.h"
#include "base/codec.h"
#include "base/io.h"
#include "tree/symlink_rule.h"

namespace hermitfs {
namespace {

constexpr std::string_view kManifestHeader = "hermitfs seed manifest 2\n";
constexpr std::string_view kUncheckedManifestHeader = "hermitfs seed manifest 1\n";

bool is_later_manifest_header(std::string_view header) {
  const size_t version_at = kManifestHeader.size() - 2;
  return header.size() > version_at && header.starts_with(kManifestHeader.substr(0, version_at)) &&
         header[version_at] > kManifestHeader[version_at] && header[version_at] <= '9';
}

std::string checksum_line(const Digest& digest) { return "end " + digest.hex() + '\n'; }

struct ManifestBatch {
  std::vector<ManifestEntry> entries;
  HERMITFS_FIELDS(entries)
};

}  // namespace

bool has_copy_of(PinnedTree& folder, const ManifestEntry& entry) {
  const Result<Attr> attr = folder.stat(entry.path);
  if (!attr || (attr->mode & S_IFMT) != (entry.mode & S_IFMT)) return false;
  if (attr->is_folder()) return true;
  if (attr->is_symlink()) {
    const auto target = contained_target(entry.path, attr->target, folder.root_path());
    return Digest::of(target.value_or(attr->target)) == entry.data;
  }
  if (attr->size != entry.size) return false;
  const Result<UniqueFd> file = folder.open_fd(entry.path, O_RDONLY | O_NONBLOCK);
  const Result<Digest> digest = file ? digest_file(file->get(), entry.size) : file.error();
  return digest && *digest == entry.data;
}

Result<ManifestWriter> ManifestWriter::create(const std::string& path) {
  ManifestWriter writer(TRY(PartialFile::create(path)));
  TRY(writer.append(kManifestHeader));
  return writer;
}

Status ManifestWriter::append(std::string_view bytes) {
  checksum_.add(bytes);
  return write_all(file_->fd(), bytes);
}

Status ManifestWriter::add(const std::vector<Piece>& pieces) {
  std::vector<ManifestEntry> entries;
  for (const Piece& piece : pieces) {
    if (piece.offset == 0 && !piece.is_last()) hasher_.emplace();
    if (hasher_) {
      if (piece.offset > 0) hasher_->add_zeros(piece.offset - hashed_);
      hasher_->add(piece.data);
      hashed_ = piece.offset + piece.data.size();
    }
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
  return append(std::to_string(record.size()) + '\n' + record);
}

Status ManifestWriter::publish() {
  TRY(write_all(file_->fd(), checksum_line(checksum_.digest())));
  return file_->publish_durably();
}

ManifestReader::ManifestReader(const std::string& path) : offset_(kManifestHeader.size()) {
  UniqueFd fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  const auto header = read_at(fd.get(), 0, kManifestHeader.size());
  if (header && (*header == kManifestHeader || *header == kUncheckedManifestHeader))
    fd_ = std::make_shared<UniqueFd>(std::move(fd));
}

bool ManifestReader::is_damaged(const std::string& path) {
  const UniqueFd fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  const auto header = read_at(fd.get(), 0, kManifestHeader.size());
  if (!header) return static_cast<bool>(fd);
  ManifestReader reader(path);
  if (!reader.fd_) return !is_later_manifest_header(*header);
  while (reader.peek() != nullptr) reader.pop();

  // The batches must end exactly where the file does, or its checksum begins.
  const auto digest = digest_file(fd.get(), reader.offset_);
  if (!digest) return true;
  const std::string expected = *header == kManifestHeader ? checksum_line(*digest) : "";
  const auto rest = read_at(fd.get(), reader.offset_, expected.size() + 1);
  return !rest || *rest != expected;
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
  const uint64_t start = offset_ + (end + 1 - line.data());
  const std::string record = TRY(read_at(fd_->get(), start, size));
  if (record.size() < size) return Error{ENODATA, "a batch is cut short"};
  batch_ = TRY(decode<ManifestBatch>(record)).entries;
  offset_ = start + size;
  next_ = 0;
  return {};
}

}  // namespace hermitfs
