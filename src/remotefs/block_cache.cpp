#include "remotefs/block_cache.h"

#include <utility>

#include "wire/protocol.h"

namespace hermitfs {

std::optional<BlockCache::Version> BlockCache::version(const FileId& id) const {
  const Lock lock(mutex_);
  const auto file = files_.find(id);
  return file == files_.end() ? std::nullopt : std::optional(file->second.version);
}

bool BlockCache::has(const FileId& id, uint64_t index) const {
  const Lock lock(mutex_);
  const auto file = files_.find(id);
  return file != files_.end() && file->second.slots.contains(index);
}

bool BlockCache::has_all(const FileId& id, uint64_t size) const {
  const Lock lock(mutex_);
  const auto file = files_.find(id);
  if (file == files_.end()) return size == 0;
  const auto& slots = file->second.slots;
  const uint64_t needed = (size + kPieceSize - 1) / kPieceSize;
  // A read at the end of a file leaves an empty block past it.
  return slots.size() == needed + std::distance(slots.lower_bound(needed), slots.end());
}

std::string* BlockCache::use(const FileId& id, uint64_t index) {
  const auto file = files_.find(id);
  if (file == files_.end() || !file->second.slots.contains(index)) return nullptr;
  slots_.splice(slots_.begin(), slots_, file->second.slots[index]);
  return &slots_.front().block;
}

bool BlockCache::read(const FileId& id, uint64_t offset, size_t size, std::string& out) {
  const Lock lock(mutex_);
  const std::string* const block = use(id, offset / kPieceSize);
  if (block == nullptr) return false;
  const size_t end = out.size() + size;
  out.append(*block, std::min(offset % kPieceSize, block->size()), size).resize(end);
  return true;
}

std::string* BlockCache::insert(const FileId& id, const Version& version, uint64_t index,
                                std::string block) {
  Content& content = files_.try_emplace(id, version).first->second;
  content.version.settled &= version.settled;
  content.slots[index] = slots_.insert(slots_.begin(), {id, index, std::move(block)});
  weight_ += slots_.front().weight();
  return &slots_.front().block;
}

void BlockCache::put(const FileId& id, const Version& version, uint64_t index, std::string block) {
  const Lock lock(mutex_);
  if (use(id, index) != nullptr) erase(slots_.begin());
  insert(id, version, index, std::move(block));
  evict();
}

void BlockCache::write(const FileId& id, const Version& version, uint64_t size, uint64_t offset,
                       std::string_view data) {
  const Lock lock(mutex_);
  while (!data.empty()) {
    const uint64_t index = offset / kPieceSize;
    const size_t skip = offset % kPieceSize;
    const std::string_view part = data.substr(0, kPieceSize - skip);
    const bool nothing_old_stays =
        offset - skip >= size ||
        (skip == 0 && (part.size() == kPieceSize || offset + part.size() >= size));
    std::string* block = use(id, index);
    if (block == nullptr && nothing_old_stays) block = insert(id, version, index, {});
    if (block != nullptr) {
      weight_ -= slots_.front().weight();
      if (block->size() < skip) block->resize(skip);
      block->replace(skip, part.size(), part);
      weight_ += slots_.front().weight();
      files_[id].version.settled = false;
    }
    offset += part.size();
    data.remove_prefix(part.size());
  }
  evict();
}

void BlockCache::restamp(const FileId& id, const Stamp& before, const Stamp& after) {
  const Lock lock(mutex_);
  const auto file = files_.find(id);
  if (file != files_.end() && file->second.version.stamp == before && before != after)
    file->second.version = {after, false};
}

void BlockCache::truncate(const FileId& id, uint64_t size) {
  const Lock lock(mutex_);
  for (auto file = files_.find(id); file != files_.end(); file = files_.find(id)) {
    const auto last = file->second.slots.rbegin()->second;
    const uint64_t start = last->index * kPieceSize;
    if (start < size) {
      if (last->block.size() > size - start) last->block.resize(size - start);
      return;
    }
    erase(last);
  }
}

void BlockCache::set_pinned(const FileId& id, bool pinned) {
  const Lock lock(mutex_);
  pinned_.erase(id);
  if (pinned) pinned_.insert(id);
}

void BlockCache::set_in_flight(const FileId& id, uint64_t index, bool in_flight) {
  const Lock lock(mutex_);
  in_flight_.erase({id, index});
  if (in_flight) in_flight_.emplace(id, index);
}

bool BlockCache::is_in_flight(const FileId& id, uint64_t index) const {
  const Lock lock(mutex_);
  return in_flight_.contains({id, index});
}

void BlockCache::erase(std::list<Slot>::iterator slot) {
  const auto file = files_.find(slot->id);
  file->second.slots.erase(slot->index);
  if (file->second.slots.empty()) files_.erase(file);
  weight_ -= slot->weight();
  slots_.erase(slot);
}

void BlockCache::evict() {
  // A few tries are enough to keep pace, and keep many pinned files from slowing every call.
  for (int spared = 0; weight_ > capacity_ && spared < 8;) {
    const auto oldest = std::prev(slots_.end());
    if (oldest->index == 0 && pinned_.contains(oldest->id) &&
        files_[oldest->id].version.stamp.size <= kPieceSize) {
      slots_.splice(slots_.begin(), slots_, oldest);
      ++spared;
    } else {
      erase(oldest);
    }
  }
}

}  // namespace hermitfs
