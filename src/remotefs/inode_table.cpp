#include "remotefs/inode_table.h"

#include <utility>
#include <vector>

#include "base/maps.h"

namespace hermitfs {
namespace {

// How long what is not watched is believed. With the trip here, that is within a second.
constexpr auto kUnwatchedLife = 800ms;
constexpr size_t kEntryWeight = 100;
constexpr size_t kInodeWeight = 190;

}  // namespace

InodeTable::InodeTable(const Attr& root, TimeSource now) : now_(std::move(now)) {
  acquire(kRoot, root);
}

std::optional<InodeTable::Number> InodeTable::resolve(const RelPath& path) const {
  Number at = kRoot;
  for (const std::string_view name : path.names()) {
    const Folder* folder = find_ptr(folders_, at);
    const Number* entry = folder != nullptr ? find_ptr(folder->entries, name) : nullptr;
    if (entry == nullptr) return std::nullopt;
    at = *entry;
  }
  return at;
}

const InodeTable::Folder* InodeTable::listing(const RelPath& path) const {
  const auto number = resolve(path);
  const Folder* folder = number ? find_ptr(folders_, *number) : nullptr;
  return folder != nullptr && folder->listed ? folder : nullptr;
}

const Attr* InodeTable::confirmed(const Number& number) const {
  const auto inode = inodes_.find(number);
  return inode == inodes_.end() ? nullptr : &inode->second.attr;
}

const Attr& InodeTable::current(const Number& number) const {
  const auto pending = pending_.find(number);
  return pending == pending_.end() ? inodes_.at(number).attr : pending->second;
}

Attr InodeTable::view(const Attr& confirmed, bool watched) const {
  const auto pending = pending_.find(confirmed.id);
  const bool overlaid = pending != pending_.end() && confirmed.is_file() && confirmed.problem == 0;
  Attr attr = overlaid ? pending->second : confirmed;
  attr.xattr_digest = confirmed.xattr_digest;  // a change to them is never laid over
  const Inode* linked = attr.is_hard_linked() ? find_ptr(inodes_, attr.id) : nullptr;
  attr.watched = watched && !overlaid && attr.problem == 0 &&
                 (!attr.is_hard_linked() || (linked != nullptr && linked->links_watched));
  return attr;
}

void InodeTable::store(Inode& inode, const Attr& attr) {
  weight_ = weight_ - inode.attr.target.size() + attr.target.size();
  inode.attr = attr;
  inode.checked = now_();
}

void InodeTable::acquire(const Number& number, const Attr& attr) {
  Inode& inode = inodes_[number];
  if (inode.references++ > 0) return;
  weight_ += kInodeWeight;
  store(inode, attr);
}

void InodeTable::release(const Number& number) {
  for (std::vector<Number> left{number}; !left.empty();) {
    const auto inode = inodes_.find(left.back());
    left.pop_back();
    if (--inode->second.references > 0) continue;
    if (const auto folder = folders_.extract(inode->first)) {
      for (const auto& [name, child] : folder.mapped().entries) {
        weight_ -= kEntryWeight + name.size();
        left.push_back(child);
      }
    }
    weight_ -= kInodeWeight + inode->second.attr.target.size();
    inodes_.erase(inode);
  }
}

std::optional<InodeTable::Number> InodeTable::swap_entry(const Number& folder,
                                                         std::string_view name,
                                                         const std::optional<Number>& number) {
  auto& entries = folders_[folder].entries;
  std::optional<Number> old;
  if (const auto entry = entries.find(name); entry != entries.end()) {
    old = entries.extract(entry).mapped();
    weight_ -= kEntryWeight + name.size();
  }
  if (number) {
    entries.emplace(name, *number);
    weight_ += kEntryWeight + name.size();
  }
  return old;
}

std::optional<Attr> InodeTable::set_entry(const Number& folder, std::string_view name,
                                          const std::optional<Attr>& attr) {
  const std::optional<Number> old = swap_entry(folder, name, std::nullopt);
  std::optional<Attr> was = old ? std::optional(inodes_.at(*old).attr) : std::nullopt;
  if (attr) {
    Number number = attr->id;
    if (attr->is_folder() || attr->problem != 0) {
      const bool same = old && old->device == kTableDevice && attr->is_same(was->id, was->mode);
      number = same ? *old : Number{kTableDevice, ++last_number_};
      if (same) store(inodes_.at(number), *attr);
    } else if (number.birth_ns == 0 && number != old && inodes_.contains(number)) {
      expire_all();  // the id may have been reused, and a removed file's name still lead here
    }
    acquire(number, *attr);
    swap_entry(folder, name, number);
  }
  if (old) release(*old);
  return was;
}

void InodeTable::update(const Attr& attr) {
  if (attr.is_folder() || attr.problem != 0) return;
  if (Inode* inode = find_ptr(inodes_, attr.id)) store(*inode, attr);
}

void InodeTable::set_links_watched(const FileId& id, bool watched) {
  if (Inode* inode = find_ptr(inodes_, id)) inode->links_watched = watched;
}

void InodeTable::lose_links_watch(const FileId& id) {
  Inode* inode = find_ptr(inodes_, id);
  if (inode != nullptr && std::exchange(inode->links_watched, false)) inode->checked = {};
}

Attr InodeTable::update_root(const Attr& attr) {
  Attr old = current(kRoot);
  store(inodes_.at(kRoot), attr);
  return old;
}

void InodeTable::mark_listed(const Number& folder, bool watched) {
  Folder& listing = folders_[folder];
  listing.listed = true;
  listing.watched = watched;
  listing.checked = now_();
}

bool InodeTable::start_listening(const RelPath& path) {
  const auto number = resolve(path);
  return number && current(*number).is_folder() && !std::exchange(folders_[*number].listened, true);
}

void InodeTable::forget_listing(const RelPath& path) {
  const auto number = resolve(path);
  if (!number) return;
  for (const auto& entries = folders_[*number].entries; !entries.empty();)
    set_entry(*number, std::string(entries.begin()->first), std::nullopt);
  folders_.erase(*number);
}

void InodeTable::move_folder(const RelPath& from, const RelPath& to) {
  const auto moving = resolve(from);
  if (!moving || !current(*moving).is_folder() || from.contains(to) || to.contains(from)) return;
  swap_entry(*resolve(from.parent()), from.name(), std::nullopt);
  const auto parent = resolve(to.parent());
  const bool has_place = parent && current(*parent).is_folder();
  if (const auto unlinked = has_place ? swap_entry(*parent, to.name(), moving) : moving)
    release(*unlinked);
}

bool InodeTable::is_recent(Clock::time_point checked, Clock::time_point since) const {
  return checked >= since || (checked > expired_at_ && since - checked < kUnwatchedLife);
}

bool InodeTable::is_fresh(const Folder& folder, Clock::time_point since) const {
  return folder.watched || is_recent(folder.checked, since);
}

bool InodeTable::is_fresh(const Folder& folder, const Number& entry,
                          Clock::time_point since) const {
  const Inode& inode = inodes_.at(entry);
  if (inode.attr.problem != 0) return is_recent(folder.checked, since);  // no event tells its end
  if (folder.watched && inode.attr.is_hard_linked() && !inode.links_watched)
    return is_recent(inode.checked, since);
  return is_fresh(folder, since);
}

void InodeTable::expire(const RelPath& path) {
  if (listing(path) != nullptr) folders_.at(*resolve(path)).checked = {};
}

void InodeTable::expire_subtree(const RelPath& path, bool lose_watches) {
  if (lose_watches && path.is_root())
    for (auto& [number, inode] : inodes_) inode.links_watched = false;
  const auto top = resolve(path);
  if (!top) return;
  for (std::vector<Number> left{*top}; !left.empty();) {
    Folder* folder = find_ptr(folders_, left.back());
    left.pop_back();
    if (folder == nullptr) continue;
    folder->watched &= !lose_watches;
    folder->listened &= !lose_watches;
    folder->checked = {};
    for (const auto& [name, child] : folder->entries)
      if (child.device == kTableDevice) left.push_back(child);
  }
}

Attr& InodeTable::pending(const FileId& id) {
  return pending_.try_emplace(id, inodes_.at(id).attr).first->second;
}

void InodeTable::drop_pending_name(const RelPath& path, const FileId& id) {
  const auto name = pending_names_.find(path);
  if (name != pending_names_.end() && name->second == id) pending_names_.erase(name);
}

void InodeTable::add_alias(const FileId& id, const FileId& sandbox_id) {
  // An inode number can come back within one tick of the clock, birth time and all.
  if (const FileId* alias = find_ptr(host_ids_, sandbox_id)) forget_alias(FileId(*alias));
  if (id == sandbox_id) return;
  forget_alias(id);
  host_ids_[sandbox_id] = id;
  sandbox_ids_[id] = sandbox_id;
}

void InodeTable::forget_alias(const FileId& id) {
  if (const auto alias = sandbox_ids_.extract(id)) host_ids_.erase(alias.mapped());
}

std::optional<FileId> InodeTable::sandbox_id(const FileId& id) const {
  if (const FileId* alias = find_ptr(sandbox_ids_, id)) return *alias;
  return id.device == kProvisionalDevice ? std::nullopt : std::optional(id);
}

Attr InodeTable::from_agent(Attr attr) const {
  if (attr.id.device >= kTableDevice) attr.id.device = 0;  // it would pass for one of ours
  attr.size = std::min<uint64_t>(attr.size, INT64_MAX);
  if (attr.problem != 0 && attr.problem != EACCES && attr.problem != ENOTCONN) attr.problem = EIO;
  if (attr.target.size() > RelPath::kMaxLength) attr.target = {};
  if (const FileId* alias = find_ptr(host_ids_, attr.id); alias && attr.is_file()) attr.id = *alias;
  return attr;
}

}  // namespace hermitfs
