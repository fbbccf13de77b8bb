#include "remotefs/sandbox_image.h"

#include <fcntl.h>

#include <algorithm>

namespace hermitfs {
namespace {

constexpr size_t kContentCapacity = 24 << 20;
// About two million entries for one request, and three million in all.
constexpr size_t kMaxListedWeight = 448 << 20;
constexpr size_t kMaxImageWeight = 672 << 20;
// The files that are looked at after a restart. The rest still fail their fsync and their rename.
constexpr size_t kMaxCheckedAfterRestart = kMaxUnanswered / 4;

class Nobody final : public TreeObserver {
  void name_changed(const RelPath&) override {}
  void attributes_changed(const RelPath&) override {}
  void file_changed(const FileId&, bool) override {}
  void watch_lost(const RelPath&) override {}
};

bool looks_alike(const Attr& a, const Attr& b) {
  return a.stamp() == b.stamp() && a.mode == b.mode && a.links == b.links;
}

bool has_other_names(const Attr& attr) { return !attr.is_folder() && attr.links > 1; }

Status check_entry(const Entry& entry) {
  if (entry.attr.target.size() > RelPath::kMaxLength)
    return Error{EPROTO, "a symlink's target is longer than 4095 bytes"};
  return RelPath::check_name(entry.name);
}

}  // namespace

TreeObserver* SandboxImage::nobody() {
  static Nobody nobody;
  return &nobody;
}

SandboxImage::SandboxImage(Link& to_sandbox, const std::string& cache_folder)
    : link(to_sandbox),
      disk(cache_folder),
      observer(nobody()),
      // A small open file is never opened in the sandbox, so this may be its only copy.
      contents(kContentCapacity,
               [this](const FileId& id) {
                 const auto file = find_open(id);
                 return file && file->attr.size <= kPieceSize;
               }),
      writes(link.welcome().boot_id) {
  const RootInfo root = link.welcome().root.value_or(RootInfo{});
  root_ = root.attr;
  space = root.space;
}

Status SandboxImage::apply(msg::Changes event) {
  for (msg::Change& change : event.changes) apply(std::move(change), *observer);
  if (event.lost) lose_watches();
  if (event.barrier) listings.expire();
  if (event.space) space = *event.space;
  keep_within_limit();
  return {};
}

void SandboxImage::apply(msg::Effects effects, bool given_up) {
  for (auto& [before, after] : effects.files) {
    after = shown(std::move(after));
    const auto file = find_open(after.id);
    auto* version = contents.version(after.id);
    if (before && file && file->latest.stamp() == *before) file->latest = after;
    if (before && version && version->stamp == *before && *before != after.stamp())
      *version = {after.stamp(), false};
    writes.seen(after, true);
    learn(after, false, *observer);
    if (after.links == 0 && !file) forget_alias(after.id);
  }
  for (msg::Change& change : effects.changes) {
    if (change.attr && change.attr->is_folder())
      writes.acknowledged(shown(*change.attr), std::nullopt);
    TreeObserver& told = change.written || given_up ? *observer : *nobody();
    apply(std::move(change), told);
  }
  if (effects.made)
    listings.store(effects.made->folder, ListingCache::Entries(), effects.made->watched);
  if (effects.space) space = *effects.space;
  keep_within_limit();
}

void SandboxImage::apply(const RelPath& path, const Result<Attr>& answer) {
  if (!answer && answer.code() != ENOENT) return;
  if (answer) learn(shown(*answer), true, *observer);
  apply(msg::Change{path, answer ? std::optional(*answer) : std::nullopt}, *observer);
}

Attr SandboxImage::apply(Attr of_open_file) {
  Attr attr = shown(std::move(of_open_file));
  learn(attr, false, *observer);
  return attr;
}

void SandboxImage::apply(msg::Change change, TreeObserver& told) {
  if (change.attr) change.attr = shown(std::move(*change.attr));
  const std::optional<Attr>& now = change.attr;
  if (change.path.is_root()) {
    if (now && now->is_folder() && !looks_alike(std::exchange(root_, *now), *now))
      told.attributes_changed({});
    if (change.renamed) lose_watches();
    return;
  }
  const std::optional<Attr> old = listings.set(change.path, now);
  compare(change.path, old ? &*old : nullptr, now ? &*now : nullptr, told);
  if (change.renamed && now && now->is_folder()) {
    listings.doubt_below(change.path);
    told.watch_lost(change.path);
  }
  if (!now) return;
  // What was written under another name has no `written` here.
  learn(*now, change.renamed && &told != nobody(), told);
  if (change.written && now->is_file()) {
    writes.written_by_others(change.path);
    invalidate(now->id);
    // Under a new stamp, what the disk holds is out of reach anyway.
    if (const auto real = real_id(now->id); real && old && old->stamp() == now->stamp())
      disk.forget(*real);
  }
}

Status SandboxImage::apply(msg::Listing page) {
  if (open_listings_ == 0) return Error{EPROTO, "a listing came that nobody asked for"};
  if (page.folder != incoming_folder_) incoming_.clear();  // the rest of that one failed
  incoming_folder_ = page.folder;
  listed_weight_ += ListingCache::weight(page.folder.str(), {});
  for (Entry& entry : page.entries) {
    TRY(check_entry(entry));
    listed_weight_ += ListingCache::weight(entry.name, entry.attr);
    // A name that is replaced during a listing can come twice. Its change is reported next.
    incoming_.insert_or_assign(std::move(entry.name), shown(std::move(entry.attr)));
  }
  if (listed_weight_ > kMaxListedWeight)
    return Error{EPROTO, "a listing is longer than the limit of about two million entries"};
  if (!page.more) finish_listing(std::move(page));
  keep_within_limit();
  return {};
}

void SandboxImage::finish_listing(msg::Listing last_page) {
  const RelPath& path = last_page.folder;
  const auto* before = listings.find(path);
  auto entries = std::exchange(incoming_, {});
  if (last_page.unchanged && before == nullptr) return;  // dropped meanwhile, and asked for again
  const bool was_watched = before != nullptr && before->watched;
  const bool was_listed = before != nullptr;

  apply(msg::Change{path, std::move(last_page.attr)}, *observer);
  if (last_page.unchanged && listings.find(path) == nullptr) return;
  const auto old =
      listings.store(path, last_page.unchanged ? std::nullopt : std::optional(std::move(entries)),
                     last_page.watched);
  const auto& now = listings.find(path)->entries;
  for (const auto& [name, attr] : old)
    if (const auto child = path.child(name); child && !now.contains(name))
      compare(*child, &attr, nullptr, *observer);
  for (const auto& [name, attr] : now) {
    const auto earlier = old.find(name);
    if ((was_listed && !last_page.unchanged) || open_files.contains(attr.id) ||
        writes.tracks(attr.id))
      if (const auto child = path.child(name))
        compare(*child, earlier == old.end() ? nullptr : &earlier->second, &attr, *observer);
    learn(attr, !was_watched || has_other_names(attr), *observer);
  }
  if (was_watched && !last_page.watched) observer->watch_lost(path);
}

void SandboxImage::end_listing() {
  --open_listings_;
  listed_weight_ = 0;
  incoming_.clear();
}

// Draws the consequences of an entry's change, other than for the file itself.
void SandboxImage::compare(const RelPath& path, const Attr* old, const Attr* now,
                           TreeObserver& told) {
  if (old != nullptr && (now == nullptr || !now->is_same(old->id, old->mode))) {
    told.name_changed(path);
    if (&told != nobody()) writes.unnamed(path, false);  // our own changes are followed exactly
    if (old->is_folder()) listings.erase_below(path);
    if (const auto file = find_open(old->id); file && file->path == path) {
      file->path.reset();
      file->checked = {};
    }
  } else if (old != nullptr && !looks_alike(*old, *now)) {
    told.attributes_changed(path);
    if (now->is_file()) told.file_changed(now->id, old->stamp() != now->stamp());
  }
  if (now == nullptr) return;
  if (const auto file = find_open(now->id)) file->path = path;
  writes.named(path, now->id);
}

void SandboxImage::learn(const Attr& attr, bool unwatched, TreeObserver& told) {
  if (attr.is_folder() || attr.problem != 0) return;
  writes.seen(attr, false);
  if (attr.links == 0)
    linked_.erase(attr.id);
  else if (has_other_names(attr) || linked_.contains(attr.id))
    if (linked_.insert_or_assign(attr.id, Linked{attr, Clock::now()}).second)
      told.file_changed(attr.id, false);

  const auto file = find_open(attr.id);
  const auto* version = contents.version(attr.id);
  if ((version != nullptr &&
       (version->stamp != attr.stamp() || (unwatched && !version->settled))) ||
      (file && file->latest.stamp() != attr.stamp()))
    invalidate(attr.id);
  if (!file) return;
  file->latest = attr;
  file->checked = Clock::now();
  if (file->unanswered() == 0) file->attr = attr;
  if (attr.links == 0 && !file->hold) file->hold = link.hold();
}

void SandboxImage::apply(const msg::Piece& piece, uint64_t index, bool fetched_ahead) {
  const Attr attr = apply(piece.attr);
  const auto file = find_open(attr.id);
  const uint64_t start = std::min(attr.size, index * kPieceSize);
  if (!piece.steady || piece.size() != std::min(kPieceSize, attr.size - start) ||
      (file && file->unanswered() > 0))
    return;
  contents.put(attr.id, {attr.stamp(), piece.settled}, index, {piece.data, fetched_ahead});
  if (piece.settled) disk.put({piece.attr.id, attr.stamp(), index}, piece.data);
}

void SandboxImage::invalidate(const FileId& id) {
  if (const auto file = find_open(id)) {
    if (file->unanswered() > 0) file->contested = true;
    keep_reachable(*file);
  }
  contents.drop(id);
  observer->file_changed(id, true);
}

// Ahead of dropping the content, which may be all that a handle has of its file.
void SandboxImage::keep_reachable(OpenFile& file) {
  if (std::ranges::all_of(file.handles, &OpenHandle::announced)) return;
  const auto* piece = contents.use(file.attr.id, 0);
  if (file.attr.size == 0 || (piece != nullptr && file.attr.size <= kPieceSize))
    file.earlier.emplace(file.attr, piece != nullptr ? piece->data : "");
  hold_open(file);
}

bool SandboxImage::fall_back(OpenFile& file) {
  if (!file.earlier || file.unanswered() > 0 || contents.has(file.attr.id, 0)) return false;
  auto [attr, data] = *std::exchange(file.earlier, std::nullopt);
  file.attr = file.latest = attr;
  contents.drop(attr.id);
  contents.put(attr.id, {attr.stamp(), false}, 0, {std::move(data)});
  observer->file_changed(attr.id, false);
  return true;
}

// A listing that was cut off starts again from its first page.
void SandboxImage::lose_agent() {
  incoming_.clear();
  listed_weight_ = 0;
  lose_watches();
  writes.disconnected();
}

// Common filesystems store a file's data in order, so a closed file that only grew is whole if its
// end is there. One that is still being written could reach its end with a gap in it.
void SandboxImage::check_for_restart() {
  const auto writes_to = [](const auto& handle) { return handle->access != O_RDONLY; };
  size_t checked = 0;
  for (WriteTracker::Written& written : writes.connected(link.welcome().boot_id)) {
    if (const auto file = find_open(written.id);
        file && std::ranges::any_of(file->handles, writes_to)) {
      writes.lost(written.id, written.path, WriteTracker::restart_error());
      for (const auto& handle : file->handles) handle->caught_by_restart = writes_to(handle);
    }
    if (++checked > kMaxCheckedAfterRestart) continue;
    const msg::Stat request{written.path, written.unflushed};
    std::ignore = link.send(request, [this, written = std::move(written)](Result<Attr> attr) {
      const std::lock_guard held(mutex);
      if (!writes.tracks(written.id)) return;
      if (attr ? shown(*attr).id != written.id : is_gone(attr.code()))
        writes.lost_by_name(written.id, written.path, WriteTracker::restart_error());
      else if (attr && attr->problem == ENODATA)
        writes.lost(written.id, written.path, WriteTracker::restart_error());
    });
  }
}

void SandboxImage::lose_watches() {
  listings.doubt_below({});
  listings.expire();
  observer->watch_lost({});
}

void SandboxImage::keep_within_limit() {
  const size_t incoming = incoming_.empty() ? 0 : listed_weight_;
  if (listings.weight() + incoming + linked_.size() * ListingCache::weight({}, Attr{}) <=
      kMaxImageWeight)
    return;
  listings.erase_below({});
  linked_.clear();
  lose_watches();
}

Attr SandboxImage::view(const Attr& entry, bool watched) const {
  if (entry.problem != 0) return entry;
  Attr attr = entry;
  if (const auto file = find_open(entry.id)) {
    attr = file->attr;
    watched &= file->unanswered() == 0;
  } else if (const auto linked = linked_.find(entry.id); linked != linked_.end()) {
    attr = linked->second.attr;
  }
  // Whatever shares an id with the entry, the entry's own type stands.
  if ((attr.mode & S_IFMT) != (entry.mode & S_IFMT)) attr = entry;
  attr.watched = watched && !has_other_names(attr);
  return attr;
}

bool SandboxImage::is_fresh(const ListingCache::Folder& folder, const Attr& entry,
                            Clock::time_point since) const {
  if (entry.problem != 0) return listings.is_recent(folder.checked, since);  // no event ends it
  const auto linked = linked_.find(entry.id);
  if (linked == linked_.end() || linked->second.attr.links == 1 || !folder.watched)
    return folder.watched || listings.is_recent(folder.checked, since);
  return listings.is_recent(linked->second.checked, since);
}

Attr SandboxImage::root() const {
  const auto* folder = listings.find({});
  return view(root_, folder != nullptr && folder->watched);
}

bool SandboxImage::is_gaining_a_file(const RelPath& folder) const {
  const auto first = being_created.upper_bound(folder);
  return first != being_created.end() && folder.contains(first->first);
}

Attr SandboxImage::shown(Attr attr) const {
  // Neither can be true, and the first would pass for a file of our own making.
  if (attr.id.device == kProvisionalDevice) attr.id.device = 0;
  attr.size = std::min<uint64_t>(attr.size, INT64_MAX);
  if (attr.problem != 0 && attr.problem != EACCES && attr.problem != ENOTCONN) attr.problem = EIO;
  if (attr.target.size() > RelPath::kMaxLength) attr.target = {};
  if (const auto alias = shown_by_real_.find(attr.id);
      alias != shown_by_real_.end() && attr.is_file())
    attr.id = alias->second;
  return attr;
}

void SandboxImage::adopt(const FileId& real, const std::shared_ptr<OpenFile>& file) {
  // An inode number can come back within one tick of the clock, birth time and all.
  if (const auto alias = shown_by_real_.find(real); alias != shown_by_real_.end())
    forget_alias(FileId(alias->second));
  if (std::exchange(file->unshown, false) && !open_files.contains(real)) {
    open_files.erase(file->attr.id);
    file->attr.id = file->latest.id = real;
    open_files[real] = file;
    contents.drop(real);
  }
  const FileId shown = file->attr.id;
  if (real == shown) return;
  forget_alias(shown);
  shown_by_real_[real] = shown;
  real_by_shown_[shown] = real;
}

void SandboxImage::forget_alias(const FileId& shown) {
  if (const auto alias = real_by_shown_.extract(shown)) shown_by_real_.erase(alias.mapped());
}

std::optional<FileId> SandboxImage::real_id(const FileId& shown) const {
  if (const auto alias = real_by_shown_.find(shown); alias != real_by_shown_.end())
    return alias->second;
  return shown.device == kProvisionalDevice ? std::nullopt : std::optional(shown);
}

std::optional<DiskCache::Key> SandboxImage::disk_key(const Attr& attr, uint64_t index) const {
  const auto real = real_id(attr.id);
  return real ? std::optional(DiskCache::Key{*real, attr.stamp(), index}) : std::nullopt;
}

std::shared_ptr<OpenFile> SandboxImage::find_open(const FileId& id) const {
  const auto file = open_files.find(id);
  return file == open_files.end() ? nullptr : file->second;
}

msg::Handle SandboxImage::announce(const OpenFile& file, OpenHandle& handle) const {
  handle.announced = true;
  if (const auto& other = handle.diverted)
    return {handle.number, handle.access, other->first, other->second, false, true};
  return {handle.number, handle.access, file.path, real_id(file.attr.id)};
}

void SandboxImage::hold_open(const OpenFile& file) {
  const uint64_t connection = link.connection();
  for (const auto& handle : file.handles) {
    if (connection != 0 && std::exchange(handle->held_on, connection) == connection) continue;
    // A failure shows when the handle is used.
    std::ignore = link.send(msg::StatHandle{announce(file, *handle)}, [](auto) {});
  }
}

void SandboxImage::release(const OpenHandle& handle) {
  // An agent that has ended holds nothing, and none should be started for this.
  if (handle.announced && link.status().state != LinkStatus::State::kResting)
    std::ignore = link.send(msg::Release{handle.number}, [](auto) {});
}

void SandboxImage::retire(const OpenFile& file) {
  if (!file.handles.empty() || file.unanswered() > 0 || find_open(file.attr.id).get() != &file)
    return;
  const FileId id = file.attr.id;
  if (file.attr.links == 0) {
    contents.drop(id);
    forget_alias(id);
  }
  open_files.erase(id);
}

Status SandboxImage::await_writes(std::unique_lock<std::mutex>& lock, const OpenFile& file) {
  return await(lock, [&file, write = file.last_write] { return file.answered >= write; });
}

Status SandboxImage::await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& ready) {
  if (ready()) return {};
  const Permit waiting = link.count_wait();
  return wait_until(changed, lock, ready);
}

}  // namespace hermitfs
