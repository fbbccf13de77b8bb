#include "remotefs/lister.h"

namespace hermitfs {
namespace {

// Events are only hints, so a watched folder that is in use is checked this often all the same.
constexpr auto kWatchedLife = 60s;
// Limits on one request. Paths are at most 4 KiB, so it stays within a message.
constexpr size_t kMaxWantedFolders = 256;
constexpr size_t kMaxEntriesConsidered = 4096;
// In a larger folder, one doubtful entry is asked about alone.
constexpr size_t kSmallFolder = 512;
// A folder can be dropped between its listing's arrival and our look at it.
constexpr int kListingTries = 8;

}  // namespace

Result<Attr> Lister::look_up(Lock& lock, const RelPath& path) {
  if (path.is_root()) return image_.root();
  const auto since = Clock::now();
  const RelPath parent = path.parent();
  for (bool relisted = false;; relisted = true) {
    if (const auto file = image_.being_created.find(path); file != image_.being_created.end())
      return file->second->attr;
    const auto listed = folder(lock, parent);
    if (listed.code() == EACCES) return stat_alone(lock, path);  // it may still be searchable
    const ListingCache::Folder& siblings = *TRY(listed);
    const auto entry = siblings.entries.find(path.name());
    if (entry == siblings.entries.end()) return os_error("stat", ENOENT);
    if (relisted || image_.is_fresh(siblings, entry->second, since)) {
      if (entry->second.problem != 0) return os_error("stat", entry->second.problem);
      return image_.view(entry->second, siblings.watched);
    }
    if (siblings.entries.size() > kSmallFolder) return stat_alone(lock, path);
    TRY(relist(lock, parent));
  }
}

Result<const ListingCache::Folder*> Lister::folder(Lock& lock, const RelPath& path) {
  const auto since = Clock::now();
  for (int tries = 0; tries < kListingTries; ++tries) {
    const ListingCache::Folder* known = image_.listings.find(path);
    if (known != nullptr && known->watched && since - known->checked > kWatchedLife) refresh(path);
    if (known != nullptr && (known->watched || image_.listings.is_recent(known->checked, since)))
      return known;
    if (tries == 0 && asked_.contains(path))
      TRY(image_.await(lock, [&] { return !asked_.contains(path); }));
    else
      TRY(relist(lock, path));
  }
  return Error{EIO, "the sandbox does not list a folder that it says is there"};
}

void Lister::refresh(const RelPath& path) {
  if (!asked_.contains(path)) std::ignore = ask(path, [](const Status&) {});
}

Status Lister::relist(Lock& lock, const RelPath& path) {
  const auto outcome = std::make_shared<std::optional<Status>>();
  TRY(ask(path, [outcome](Status status) { *outcome = std::move(status); }));
  TRY(image_.await(lock, [&] { return outcome->has_value(); }));
  return **outcome;
}

Status Lister::ask(const RelPath& path, const std::function<void(Status)>& done) {
  msg::List request;
  if (image_.listings.find(path) != nullptr)
    want_doubtful(path, request);
  else
    want_unlisted(path, request);

  TRY(image_.link.send(request, [this, request, done](Status status) {
    const std::lock_guard lock(image_.mutex);
    image_.end_listing();
    for (const auto& wanted : request.folders) asked_.erase(asked_.find(wanted.folder));
    const RelPath& first = request.folders.front().folder;
    if (status.code() == ENOENT || status.code() == ENOTDIR || status.code() == EACCES) {
      image_.listings.erase_below(first);
      image_.listings.expire(first.parent());
    }
    done(std::move(status));
    image_.changed.notify_all();
  }));
  image_.begin_listing();
  for (const auto& wanted : request.folders) asked_.insert(wanted.folder);
  return {};
}

Result<Attr> Lister::stat_alone(Lock& lock, const RelPath& path) {
  return image_.ask(lock, msg::Stat{path}, [this, path](Result<Attr> answer, bool) -> Result<Attr> {
    image_.apply(path, answer);
    return image_.view(image_.apply(TRY(std::move(answer))), false);
  });
}

// `first`, and the listed folders after it that are in doubt too, each with its fingerprint.
void Lister::want_doubtful(const RelPath& first, msg::List& request) const {
  const auto now = Clock::now();
  const auto& folders = image_.listings.folders();
  size_t considered = 0;
  for (auto next = folders.find(first); next != folders.end(); ++next) {
    const auto& [path, folder] = *next;
    considered += folder.entries.size() + 1;
    if (path != first) {
      if (considered > kMaxEntriesConsidered || request.folders.size() == kMaxWantedFolders) break;
      const bool sound = folder.watched ? now - folder.checked < kWatchedLife
                                        : image_.listings.is_recent(folder.checked, now);
      if (sound || asked_.contains(path)) continue;
    }
    uint64_t sum = 0;
    for (const auto& [name, attr] : folder.entries) {
      Entry entry{name, attr};
      entry.attr.id = image_.real_id(attr.id).value_or(attr.id);
      sum += fingerprint(std::move(entry));
    }
    request.folders.push_back({path, sum});
  }
}

// `first`, and the unlisted folders that a depth-first walk would come to after it.
void Lister::want_unlisted(const RelPath& first, msg::List& request) const {
  request.folders.push_back({first});
  size_t considered = 0;
  for (RelPath at = first; !at.is_root(); at = at.parent()) {
    const RelPath parent = at.parent();
    const ListingCache::Folder* siblings = image_.listings.find(parent);
    if (siblings == nullptr) return;
    for (auto next = siblings->entries.upper_bound(at.name()); next != siblings->entries.end();
         ++next) {
      if (++considered > kMaxEntriesConsidered || request.folders.size() == kMaxWantedFolders)
        return;
      if (!is_worth_listing_ahead(next->second)) continue;
      auto path = parent.child(next->first);
      if (path && image_.listings.find(*path) == nullptr && !asked_.contains(*path))
        request.folders.push_back({std::move(*path)});
    }
  }
}

}  // namespace hermitfs
