#include "remotefs/lister.h"

#include <algorithm>

#include "base/maps.h"

namespace hermitfs {
namespace {

// Events are only hints, so a watched folder that is in use is checked this often all the same.
constexpr auto kWatchedLife = 60s;
// Limits on one request. Paths are at most 4 KiB, so it stays within a message.
constexpr size_t kMaxWantedFolders = 400;
constexpr size_t kMaxFingerprinted = 4096;
// How many entries are looked through for folders to list.
constexpr size_t kMaxWalked = 16384;
// Reading this many entries earns a request for what lies ahead, which brings four times as many.
constexpr size_t kEntriesPerLookAhead = 1024;
// An expired entry is asked about alone, once for each so many entries of its folder. After that,
// listing the folder again costs less.
constexpr size_t kEntriesPerLoneStat = 512;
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
    if (std::exchange(lone_stats_in_, parent) != parent) lone_stats_ = 0;
    if (++lone_stats_ * kEntriesPerLoneStat < siblings.entries.size())
      return stat_alone(lock, path);
    lone_stats_ = 0;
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

Result<const InodeTable::Folder*> Lister::read_folder(Lock& lock, const RelPath& path) {
  using enum ListingWalk::Direction;
  if (!last_read_.contains(path)) direction_ = path > last_read_ ? kForward : kBackward;
  last_read_ = path;
  const InodeTable::Folder* listing = TRY(folder(lock, path));
  entries_read_ += listing->entries.size() + 1;
  // Looking ahead passes over all that is listed already, so it is done the less often for that.
  if (entries_read_ < std::max(kEntriesPerLookAhead, listed_ahead_ / 3)) return listing;
  entries_read_ = 0;
  msg::List request;
  listed_ahead_ = add_unlisted({.folder = path, .direction = direction_}, request);
  if (!request.folders.empty()) std::ignore = send_list(std::move(request), [](const Status&) {});
  return listing;
}

void Lister::refresh(const RelPath& path) {
  if (!in_flight_.contains(path)) std::ignore = send_list(plan_request(path), [](const Status&) {});
}

// The agent lists nothing below a folder that comes with a fingerprint, even a wrong one.
Status Lister::list_alone(Lock& lock, const std::vector<RelPath>& folders) {
  std::set<RelPath> wanted;
  for (RelPath path : folders)
    while (wanted.insert(path).second && !inodes_.resolve(path)) path = path.parent();
  for (const auto since = Clock::now();; wanted.erase(wanted.begin())) {
    std::erase_if(wanted, [&](const RelPath& path) {
      const InodeTable::Folder* known = inodes_.listing(path);
      return known != nullptr && inodes_.is_fresh(*known, since);
    });
    if (wanted.empty()) return {};
    msg::List request;
    for (const RelPath& path : wanted) {
      if (request.folders.size() == kMaxWantedFolders) break;
      const InodeTable::Folder* known = inodes_.listing(path);
      request.folders.push_back(known != nullptr ? with_fingerprint(path, *known)
                                                 : msg::List::Wanted{path, 1});
    }
    Status listed = await_list(lock, std::move(request));
    if (!listed && listed.code() != ENOENT && listed.code() != ENOTDIR && listed.code() != EACCES)
      return listed;
  }
}

Status Lister::list_with_subfolders(Lock& lock, const std::vector<RelPath>& folders) {
  msg::List request;
  for (const RelPath& path : folders)
    if (request.folders.size() < kMaxWantedFolders && inodes_.listing(path) == nullptr)
      request.folders.push_back({path});
  return request.folders.empty() ? Status() : await_list(lock, std::move(request));
}

Status Lister::relist(Lock& lock, const RelPath& path) {
  return await_list(lock, plan_request(path));
}

Status Lister::await_list(Lock& lock, msg::List request) {
  const auto outcome = std::make_shared<std::optional<Status>>();
  TRY(send_list(std::move(request), [outcome](Status status) { *outcome = std::move(status); }));
  TRY(client_.wait(lock, [&] { return outcome->has_value(); }));
  return **outcome;
}

Status Lister::send_list(msg::List planned, const std::function<void(Status)>& done) {
  const auto request = std::make_shared<const msg::List>(std::move(planned));
  TRY(client_.send(*request, [this, request, done](Status status) {
    const RelPath& path = request->folders.front().folder;
    updater_.end_listing();
    for (const auto& wanted : request->folders) in_flight_.erase(in_flight_.find(wanted.folder));
    if (status.code() == ENOENT || status.code() == ENOTDIR || status.code() == EACCES) {
      // An unreadable folder keeps the subfolders that were reached through it.
      if (inodes_.listing(path) != nullptr) {
        inodes_.forget_listing(path);
        updater_.observer().watch_lost(path);
      }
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

// `first`, and the nearby folders in the same state: those that are due for a check if it is
// listed, and else those that are not listed.
msg::List Lister::plan_request(const RelPath& first) const {
  msg::List request;
  if (inodes_.listing(first) != nullptr) {
    add_due(first, request);
    return request;
  }
  request.folders.push_back({first});
  if (first.is_root()) return request;
  for (const ListingWalk::Direction direction : {direction_, opposite(direction_)})
    add_unlisted(ListingWalk::beside(first, direction), request);
  return request;
}

size_t Lister::add_unlisted(ListingWalk walk, msg::List& request) const {
  using enum ListingWalk::Next;
  size_t listed_before = 0;
  walk.run_on_folders(inodes_, kMaxWalked, [&](const RelPath& path, const auto* listed) {
    if (request.folders.size() >= kMaxWantedFolders) return kStop;
    if (listed != nullptr) {
      if (request.folders.empty()) listed_before += listed->entries.size();
      return kEnter;
    }
    if (is_worth_listing_ahead(inodes_.current(*inodes_.resolve(path))) &&
        !in_flight_.contains(path))
      request.folders.push_back({path});
    return kPass;
  });
  return request.folders.empty() ? kMaxWalked : std::min(listed_before, kMaxWalked);
}

void Lister::add_due(const RelPath& first, msg::List& request) const {
  using enum ListingWalk::Next;
  const InodeTable::Folder& listing = *inodes_.listing(first);
  request.folders.push_back(with_fingerprint(first, listing));
  size_t fingerprinted = listing.entries.size();
  const auto now = Clock::now();
  ListingWalk walk{.folder = first, .direction = direction_};
  walk.run_on_folders(inodes_, kMaxWalked, [&](const RelPath& path, const auto* listed) {
    if (request.folders.size() >= kMaxWantedFolders) return kStop;
    if (listed == nullptr) return kPass;
    if ((fingerprinted += listed->entries.size() + 1) > kMaxFingerprinted) return kStop;
    const auto is_fresh = [&](const auto& entry) {
      return inodes_.is_fresh(*listed, entry.second, now);
    };
    if (!in_flight_.contains(path) &&
        (is_due(inodes_, *listed, now) || !std::ranges::all_of(listed->entries, is_fresh)))
      request.folders.push_back(with_fingerprint(path, *listed));
    return kEnter;
  });
}

}  // namespace hermitfs
