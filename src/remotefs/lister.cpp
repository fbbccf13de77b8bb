#include "remotefs/lister.h"

#include "base/maps.h"

namespace hermitfs {
namespace {

// Events are only hints, so a watched folder that is in use is checked this often all the same.
constexpr auto kWatchedLife = 60s;
// Limits on one request. Paths are at most 4 KiB, so it stays within a message.
constexpr size_t kMaxWantedFolders = 256;
constexpr size_t kMaxFingerprinted = 4096;
constexpr size_t kMaxWalked = 2 * kMaxFingerprinted;
// In a larger folder, one expired entry is asked about alone.
constexpr size_t kSmallFolder = 512;
// A folder can be dropped between its listing's arrival and our look at it.
constexpr int kListingTries = 8;

bool is_due(const InodeTable& inodes, const InodeTable::Folder& folder, Clock::time_point now) {
  if (!folder.watched) return !inodes.is_recent(folder.checked, now);
  return folder.checked == Clock::time_point() || now - folder.checked > kWatchedLife;
}

}  // namespace

Result<Attr> Lister::look_up(Lock& lock, const RelPath& path) {
  if (path.is_root()) {
    const InodeTable::Folder* root = inodes_.listing(path);
    return inodes_.view(inodes_.current(*inodes_.resolve(path)), root != nullptr && root->watched);
  }
  const auto since = Clock::now();
  const RelPath parent = path.parent();
  for (bool relisted = false;; relisted = true) {
    if (const FileId* id = find_ptr(inodes_.pending_names(), path)) return inodes_.current(*id);
    const auto listed = folder(lock, parent);
    if (listed.code() == EACCES) return stat_alone(lock, path);  // it may still be searchable
    const InodeTable::Folder& siblings = *TRY(listed);
    const auto entry = siblings.entries.find(path.name());
    if (entry == siblings.entries.end()) return os_error("stat", ENOENT);
    if (relisted || inodes_.is_fresh(siblings, entry->second, since)) {
      const Attr& attr = *inodes_.confirmed(entry->second);
      if (attr.problem != 0) return os_error("stat", attr.problem);
      return inodes_.view(attr, siblings.watched);
    }
    if (siblings.entries.size() > kSmallFolder) return stat_alone(lock, path);
    TRY(relist(lock, parent));
  }
}

Result<const InodeTable::Folder*> Lister::folder(Lock& lock, const RelPath& path) {
  const auto since = Clock::now();
  for (int tries = 0; tries < kListingTries; ++tries) {
    const InodeTable::Folder* known = inodes_.listing(path);
    if (known != nullptr && known->watched && is_due(inodes_, *known, since)) refresh(path);
    if (known != nullptr && inodes_.is_fresh(*known, since)) return known;
    if (!inodes_.resolve(path)) {  // a listing needs the folders above it in the table
      if (!TRY(look_up(lock, path)).is_folder()) return os_error("list", ENOTDIR);
    } else if (tries < 2 && in_flight_.contains(path)) {
      TRY(client_.wait(lock, [&] { return !in_flight_.contains(path); }));
    } else {
      TRY(relist(lock, path));
    }
  }
  return Error{EIO, "the sandbox does not list a folder that it says is there"};
}

void Lister::refresh(const RelPath& path) {
  if (!in_flight_.contains(path)) std::ignore = send_list(path, [](const Status&) {});
}

Status Lister::relist(Lock& lock, const RelPath& path) {
  const auto outcome = std::make_shared<std::optional<Status>>();
  TRY(send_list(path, [outcome](Status status) { *outcome = std::move(status); }));
  TRY(client_.wait(lock, [&] { return outcome->has_value(); }));
  return **outcome;
}

Status Lister::send_list(const RelPath& path, const std::function<void(Status)>& done) {
  const auto request = std::make_shared<const msg::List>(plan_request(path));
  TRY(client_.send(*request, [this, request, path, done](Status status) {
    updater_.end_listing();
    for (const auto& wanted : request->folders) in_flight_.erase(in_flight_.find(wanted.folder));
    if (status.code() == ENOENT || status.code() == ENOTDIR || status.code() == EACCES) {
      // An unreadable folder keeps the subfolders that were reached through it.
      if (inodes_.listing(path) != nullptr) inodes_.forget_listing(path);
      inodes_.expire(path.parent());
    }
    done(std::move(status));
  }));
  updater_.begin_listing();
  for (const auto& wanted : request->folders) in_flight_.insert(wanted.folder);
  return {};
}

Result<Attr> Lister::stat_alone(Lock& lock, const RelPath& path) {
  return client_.call(lock, msg::Stat{.path = path},
                      [this, path](Result<Attr> attr, bool) -> Result<Attr> {
                        updater_.apply_stat(path, attr);
                        return inodes_.view(inodes_.from_agent(TRY(std::move(attr))), false);
                      });
}

msg::List::Wanted Lister::with_fingerprint(const RelPath& path,
                                           const InodeTable::Folder& folder) const {
  uint64_t sum = 0;
  for (const auto& [name, number] : folder.entries) {
    Entry entry{name, *inodes_.confirmed(number)};
    entry.attr.id = inodes_.sandbox_id(entry.attr.id).value_or(entry.attr.id);
    sum += fingerprint(std::move(entry));
  }
  return {path, sum};
}

// `first`, and the folders in the same state that a depth-first walk would come to after it: those
// that are due for a check if it is listed, and else those that are not listed.
msg::List Lister::plan_request(const RelPath& first) const {
  const InodeTable::Folder* folder = inodes_.listing(first);
  const bool checking = folder != nullptr;
  msg::List request{
      .folders = {checking ? with_fingerprint(first, *folder) : msg::List::Wanted{first}}};
  size_t fingerprinted = checking ? folder->entries.size() : 0;
  const auto now = Clock::now();
  RelPath at = first;
  std::string after;
  for (size_t walked = 0; walked < kMaxWalked && request.folders.size() < kMaxWantedFolders;
       ++walked) {
    if (folder == nullptr || folder->entries.upper_bound(after) == folder->entries.end()) {
      if (at.is_root()) break;
      after = at.name();
      folder = inodes_.listing(at = at.parent());
      continue;
    }
    const auto& [name, number] = *folder->entries.upper_bound(after);
    after = name;
    const Attr& attr = *inodes_.confirmed(number);
    if (!attr.is_folder()) continue;
    const auto path = at.child(name);
    if (!path) continue;
    const InodeTable::Folder* listed = inodes_.listing(*path);
    const bool asked = in_flight_.contains(*path);
    if (!checking && listed == nullptr && !asked && is_worth_listing_ahead(attr))
      request.folders.push_back({*path});
    if (!checking || listed == nullptr) continue;
    if ((fingerprinted += listed->entries.size() + 1) > kMaxFingerprinted) break;
    if (!asked && is_due(inodes_, *listed, now))
      request.folders.push_back(with_fingerprint(*path, *listed));
    at = *path;
    folder = listed;
    after.clear();
  }
  return request;
}

}  // namespace hermitfs
