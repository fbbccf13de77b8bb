#include "remotefs/content_cache.h"

#include "wire/protocol.h"

namespace hermitfs {

ContentCache::Version* ContentCache::version(const FileId& id) {
  const auto file = files_.find(id);
  return file == files_.end() ? nullptr : &file->second.version;
}

bool ContentCache::has(const FileId& id, uint64_t index) const {
  const auto file = files_.find(id);
  return file != files_.end() && file->second.slots.contains(index);
}

bool ContentCache::has_all(const FileId& id, uint64_t size) const {
  for (uint64_t index = 0; index * kPieceSize < size; ++index)
    if (!has(id, index)) return false;
  return true;
}

ContentCache::Piece* ContentCache::use(const FileId& id, uint64_t index) {
  if (!has(id, index)) return nullptr;
  const auto slot = files_[id].slots[index];
  slots_.splice(slots_.begin(), slots_, slot);
  return &slot->piece;
}

void ContentCache::put(const FileId& id, const Version& version, uint64_t index, Piece piece) {
  if (has(id, index)) erase(files_[id].slots[index]);
  Content& content = files_.try_emplace(id, version).first->second;
  content.version.settled &= version.settled;
  content.slots[index] = slots_.insert(slots_.begin(), {id, index, std::move(piece)});
  weight_ += slots_.front().weight();
  evict();
}

void ContentCache::write(const FileId& id, const Version& version, uint64_t size, uint64_t offset,
                         std::string_view data) {
  while (!data.empty()) {
    const uint64_t index = offset / kPieceSize;
    const size_t skip = offset % kPieceSize;
    const std::string_view part = data.substr(0, kPieceSize - skip);
    const bool nothing_old_stays =
        offset - skip >= size ||
        (skip == 0 && (part.size() == kPieceSize || offset + part.size() >= size));
    if (nothing_old_stays && !has(id, index)) put(id, version, index, {});
    if (Piece* piece = use(id, index)) {
      weight_ -= slots_.front().weight();
      if (piece->data.size() < skip) piece->data.resize(skip);
      piece->data.replace(skip, part.size(), part);
      weight_ += slots_.front().weight();
      files_[id].version.settled = false;
    }
    offset += part.size();
    data.remove_prefix(part.size());
  }
  evict();
}

void ContentCache::truncate(const FileId& id, uint64_t size) {
  for (auto file = files_.find(id); file != files_.end(); file = files_.find(id)) {
    const auto last = file->second.slots.rbegin()->second;
    const uint64_t start = last->index * kPieceSize;
    if (start < size) {
      if (last->piece.data.size() > size - start) last->piece.data.resize(size - start);
      return;
    }
    erase(last);
  }
}

void ContentCache::erase(std::list<Slot>::iterator slot) {
  const auto file = files_.find(slot->id);
  file->second.slots.erase(slot->index);
  if (file->second.slots.empty()) files_.erase(file);
  weight_ -= slot->weight();
  slots_.erase(slot);
}

void ContentCache::evict() {
  // A few tries are enough to keep pace, and keep many pinned files from slowing every call.
  for (int spared = 0; weight_ > capacity_ && spared < 8;) {
    const auto oldest = std::prev(slots_.end());
    if (pinned_(oldest->id)) {
      slots_.splice(slots_.begin(), slots_, oldest);
      ++spared;
    } else {
      erase(oldest);
    }
  }
}

}  // namespace hermitfs
