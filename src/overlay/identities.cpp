#include "overlay/identities.h"

#include "base/maps.h"

namespace hermitfs::overlay {
namespace {

// Real device numbers have 32 bits, and RemoteTree's made-up ones are small negative numbers.
constexpr int kSideShift = 62;
constexpr uint64_t kDeviceMask = (uint64_t{1} << kSideShift) - 1;
constexpr uint64_t kNegativeDevice = uint64_t{1} << (kSideShift - 1);
constexpr uint64_t kMadeUpDevice = ~kDeviceMask;

FileId tagged_id(const StoredId& stored) {
  FileId id = stored.id;
  id.device = (id.device & kDeviceMask) | static_cast<uint64_t>(stored.side) << kSideShift;
  return id;
}

}  // namespace

// An inode number is reused as soon as its file is gone, but the file's copy may still show it.
bool Identities::is_lent(const FileId& tagged) const {
  const auto next = tagged_.lower_bound({tagged.device, tagged.inode, INT64_MIN});
  return next != tagged_.end() && next->first.device == tagged.device &&
         next->first.inode == tagged.inode;
}

FileId Identities::shown(const StoredId& stored) {
  const FileId tagged = tagged_id(stored);
  const Lock lock(mutex_);
  if (const FileId* alias = find_ptr(shown_, tagged)) return *alias;
  if (!is_lent(tagged)) return tagged;
  const FileId made_up{kMadeUpDevice, ++last_number_};
  add_alias(tagged, made_up);
  return made_up;
}

StoredId Identities::stored(const FileId& shown) const {
  const Lock lock(mutex_);
  const FileId* alias = find_ptr(tagged_, shown);
  FileId id = alias != nullptr ? *alias : shown;
  if (id.device == kMadeUpDevice) return {};  // its alias is forgotten
  const auto side = static_cast<Side>(id.device >> kSideShift);
  id.device &= kDeviceMask;
  if ((id.device & kNegativeDevice) != 0) id.device |= ~kDeviceMask;
  return {side, id};
}

void Identities::moved(const StoredId& original, const StoredId& copy) {
  const FileId id = shown(original);
  const Lock lock(mutex_);
  drop_alias(tagged_id(original));
  drop_alias(tagged_id(copy));
  add_alias(tagged_id(copy), id);
}

void Identities::add_alias(const FileId& tagged, const FileId& shown) {
  if (by_age_.size() == kMaxAliases) {
    drop_alias(by_age_.front());
    by_age_.pop_front();
  }
  shown_[tagged] = shown;
  tagged_[shown] = tagged;
  by_age_.push_back(tagged);
}

void Identities::drop_alias(const FileId& tagged) {
  if (const auto alias = shown_.extract(tagged)) tagged_.erase(alias.mapped());
}

}  // namespace hermitfs::overlay
