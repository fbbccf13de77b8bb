#include "fs/save_detector.h"

#include <algorithm>

#include "base/maps.h"

namespace hermitfs {
namespace {

constexpr size_t kMaxNewFiles = 16384;
constexpr size_t kMaxBackups = 64;

// As `name~`, `name.bak` and `.name.old` are.
bool is_backup_name(const RelPath& original, const RelPath& path) {
  const std::string_view name = path.name();
  return original.parent() == path.parent() &&
         (name.starts_with(original.name()) ||
          (name.starts_with('.') && name.substr(1).starts_with(original.name())));
}

}  // namespace

void SaveDetector::created(const FileId& id, pid_t creator) {
  const Lock lock(mutex_);
  new_[id] = {creator};
  created_.push_back(id);
  if (created_.size() <= kMaxNewFiles) return;
  new_.erase(created_.front());
  created_.pop_front();
}

bool SaveDetector::is_new(const FileId& id) {
  const Lock lock(mutex_);
  return new_.contains(id);
}

void SaveDetector::has_inherited(const FileId& id) {
  const Lock lock(mutex_);
  new_.erase(id);
}

void SaveDetector::changed_xattrs(const FileId& id) {
  const Lock lock(mutex_);
  if (NewFile* file = find_ptr(new_, id)) file->has_own_xattrs = true;
}

void SaveDetector::read_xattrs(const FileId& id, pid_t reader) {
  const Lock lock(mutex_);
  if (NewFile* file = find_ptr(new_, id)) file->has_own_xattrs |= file->creator == reader;
}

bool SaveDetector::has_own_xattrs(const FileId& id) {
  const Lock lock(mutex_);
  const NewFile* file = find_ptr(new_, id);
  return file != nullptr && file->has_own_xattrs;
}

void SaveDetector::renamed(const RelPath& from, const RelPath& to, const FileId& id) {
  if (!is_backup_name(from, to)) return;
  const Lock lock(mutex_);
  backups_.push_front({from, to, id});
  if (backups_.size() > kMaxBackups) backups_.pop_back();
}

std::optional<SaveDetector::Backup> SaveDetector::take_backup(const RelPath& original) {
  const Lock lock(mutex_);
  const auto found = std::ranges::find(backups_, original, &Backup::original);
  if (found == backups_.end()) return std::nullopt;
  Backup backup = std::move(*found);
  backups_.erase(found);
  return backup;
}

}  // namespace hermitfs
