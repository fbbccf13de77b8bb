#include "remotefs/cache_updater.h"

#include "remotefs/listing_events.h"

namespace hermitfs {
namespace {

// Limits on memory, in bytes: about two million entries each.
constexpr size_t kMaxListedWeight = 448 << 20;
constexpr size_t kMaxTableWeight = 672 << 20;
constexpr size_t kIncomingEntryWeight = 200;

class NullObserver final : public TreeObserver {
  void name_changed(const RelPath&) override {}
  void attributes_changed(const RelPath&) override {}
  void file_changed(const FileId&, bool) override {}
  void watch_lost(const RelPath&) override {}
};

bool is_same_entry(const std::optional<Attr>& old, const std::optional<Attr>& now) {
  return old && now ? now->is_same(old->id, old->mode) : !old && !now;
}

bool looks_alike(const Attr& a, const Attr& b) {
  return a.stamp() == b.stamp() && a.mode == b.mode && a.links == b.links;
}

}  // namespace

CacheUpdater::CacheUpdater(Link& link, InodeTable& inodes, BlockCache& blocks, DiskCache& disk,
                           OpenFiles& files, WriteTracker& writes)
    : link_(link), inodes_(inodes), blocks_(blocks), disk_(disk), files_(files), writes_(writes) {
  space_ = link.welcome().root.value_or(RootInfo{}).space;
  observe(nullptr);
}

void CacheUpdater::observe(TreeObserver* observer) {
  static NullObserver nobody;
  observer_ = observer != nullptr ? observer : &nobody;
}

Status CacheUpdater::apply(msg::Changes event) {
  for (msg::Change& change : event.changes) apply_change(std::move(change), false);
  for (const FileId& sandbox_id : event.unwatched) {
    const FileId id = inodes_.from_agent({.id = sandbox_id, .mode = S_IFREG}).id;
    inodes_.lose_links_watch(id);
    observer_->file_changed(id, true);
  }
  if (event.lost) lose_watches();
  if (event.barrier) inodes_.expire_all();
  if (event.space) space_ = *event.space;
  keep_within_limit();
  return {};
}

Status CacheUpdater::apply(const msg::FolderMoved& event) {
  if (event.from.is_root() || event.to.is_root()) return Error{EPROTO, "the root cannot be moved"};
  inodes_.move_folder(event.from, event.to);
  apply_rename(event.from, event.to, false, true);
  return {};
}

Status CacheUpdater::apply(const msg::Events& page) {
  if (sink_ != nullptr) sink_->happened(page.events);
  return {};
}

void CacheUpdater::apply_rename(const RelPath& from, const RelPath& to, bool exchange,
                                bool tell_observer) {
  writes_.renamed(from, to, exchange);
  files_.renamed(from, to, exchange);
  // The agent may have looked at an old path just after the move. The listings go on answering, and
  // are checked in the background when they are next used.
  inodes_.expire_subtree(to, false);
  if (!tell_observer) return;
  observer_->name_changed(from);
  observer_->name_changed(to);
}

void CacheUpdater::apply(msg::Effects effects, bool abandoned) {
  for (auto& [before, after] : effects.files) {
    after = inodes_.from_agent(std::move(after));
    // If the file was as we knew it, this change is the only one, and the caches have it already.
    if (const Attr* known = inodes_.confirmed(after.id); known && known->stamp() == before) {
      if (abandoned || after.links > known->links) observer_->file_changed(after.id, abandoned);
      inodes_.update(after);
    }
    if (before) blocks_.restamp(after.id, *before, after.stamp());
    writes_.seen(after, true);
    update_file(after, false);
    if (after.links == 0 && !files_.find(after.id)) inodes_.forget_alias(after.id);
  }
  for (msg::Change& change : effects.changes) {
    if (change.attr && change.attr->is_folder())
      writes_.acknowledged(inodes_.from_agent(*change.attr), std::nullopt);
    const bool own = !change.written && !abandoned;
    apply_change(std::move(change), own);
  }
  if (const auto made = effects.made ? inodes_.resolve(effects.made->folder) : std::nullopt;
      made && inodes_.current(*made).is_folder()) {
    inodes_.forget_listing(effects.made->folder);
    inodes_.mark_listed(*made, effects.made->watched);
  }
  if (effects.space) space_ = *effects.space;
  keep_within_limit();
}

void CacheUpdater::apply_stat(const RelPath& path, const Result<Attr>& answer) {
  if (!answer && answer.code() != ENOENT) return;
  if (answer) update_file(inodes_.from_agent(*answer), true);
  apply_change({path, answer ? std::optional(*answer) : std::nullopt}, false, true);
}

Attr CacheUpdater::apply_fstat(const Attr& answer) {
  Attr attr = inodes_.from_agent(answer);
  update_file(attr, false);
  return attr;
}

void CacheUpdater::apply_change(msg::Change change, bool own, bool on_request) {
  if (change.attr) change.attr = inodes_.from_agent(std::move(*change.attr));
  const RelPath& path = change.path;
  const std::optional<Attr>& now = change.attr;
  const bool is_folder = now && now->is_folder();
  if (path.is_root()) {
    if (is_folder && !looks_alike(inodes_.update_root(*now), *now) && !own)
      observer_->attributes_changed({});
    if (change.renamed) lose_watches();
    return;
  }
  std::optional<Attr> old;
  if (const auto parent = inodes_.resolve(path.parent());
      parent && (inodes_.listing(path.parent()) != nullptr || inodes_.resolve(path) ||
                 (on_request && is_folder && inodes_.current(*parent).is_folder()))) {
    old = set_entry(*parent, path, now, own);
    if (!is_same_entry(old, now)) observer_->entry_changed(path, own);
  }
  if (change.renamed && is_folder) {
    inodes_.expire_subtree(path, true);
    if (!own) observer_->watch_lost(path);
  }
  if (!now) return;
  if (const auto file = files_.find(now->id)) file->path = path;
  writes_.named(path, now->id);
  // A write under the file's earlier name has no `written` here.
  update_file(*now, change.renamed && !own);
  if (!change.written || !now->is_file()) return;
  writes_.written_by_others(path);
  invalidate(now->id);
  // Under a new stamp, the disk cache's blocks are not found anyway.
  if (const auto id = inodes_.sandbox_id(now->id); id && old && old->stamp() == now->stamp())
    disk_.forget(*id);
}

// Returns the entry's old attributes.
std::optional<Attr> CacheUpdater::set_entry(const InodeTable::Number& folder, const RelPath& path,
                                            const std::optional<Attr>& now, bool own) {
  auto old = inodes_.set_entry(folder, path.name(), now);
  if (old && !is_same_entry(old, now)) {
    if (!own) {
      observer_->name_changed(path);
      writes_.unnamed(path, false);
    }
    if (const auto file = files_.find(old->id); file && file->path == path) {
      file->path.reset();
      file->checked = {};
    }
  } else if (old && !own && !looks_alike(*old, *now)) {
    observer_->attributes_changed(path);
  }
  return old;
}

void CacheUpdater::update_file(const Attr& attr, bool unwatched) {
  if (attr.is_folder() || attr.problem != 0) return;
  writes_.seen(attr, false);
  const Attr* known = inodes_.confirmed(attr.id);
  const bool written = known != nullptr && known->stamp() != attr.stamp();
  const auto cached = blocks_.version(attr.id);
  if (written || (cached && (cached->stamp != attr.stamp() || (unwatched && !cached->settled))))
    invalidate(attr.id);
  else if (known != nullptr && !looks_alike(*known, attr))
    observer_->file_changed(attr.id, false);
  inodes_.update(attr);

  const auto file = files_.find(attr.id);
  if (!file) return;
  file->checked = Clock::now();
  if (file->unanswered() == 0) inodes_.drop_pending(attr.id);
  if (attr.links == 0 && !file->connection) file->connection = link_.hold();
}

Status CacheUpdater::apply(msg::Listing page) {
  if (open_listings_ == 0) return Error{EPROTO, "a listing came that nobody asked for"};
  if (page.folder != incoming_folder_) incoming_.clear();  // the rest of that one failed
  incoming_folder_ = page.folder;
  listed_weight_ += kIncomingEntryWeight + page.folder.str().size();
  for (auto& [name, attr] : page.entries) {
    if (attr.target.size() > RelPath::kMaxLength)
      return Error{EPROTO, "a symlink's target is longer than 4095 bytes"};
    TRY(RelPath::check_name(name));
    listed_weight_ += kIncomingEntryWeight + name.size() + attr.target.size();
    // A name that is replaced during a listing can come twice. Its change is reported next.
    incoming_.insert_or_assign(std::move(name), inodes_.from_agent(std::move(attr)));
  }
  if (listed_weight_ > kMaxListedWeight)
    return Error{EPROTO, "a listing is longer than the limit of about two million entries"};
  if (!page.more) finish_listing(std::move(page));
  keep_within_limit();
  return {};
}

// A listing that has no place in the table any more is dropped, and the Lister asks again.
void CacheUpdater::finish_listing(msg::Listing last_page) {
  const RelPath& path = last_page.folder;
  auto entries = std::exchange(incoming_, {});
  apply_change({path, std::move(last_page.attr)}, false, true);
  const auto folder = inodes_.resolve(path);
  const InodeTable::Folder* before = inodes_.listing(path);
  if (!folder || !inodes_.current(*folder).is_folder() || (last_page.unchanged && !before)) return;
  const bool was_listed = before != nullptr;
  const bool was_watched = before != nullptr && before->watched;
  // Under a watch, the agent has sent the events.
  const bool reports = sink_ != nullptr && before != nullptr && !was_watched;
  ListingEvents differences(path);

  inodes_.mark_listed(*folder, last_page.watched);
  std::vector<std::string> removed;
  for (const auto& [name, number] : inodes_.listing(path)->entries) {
    if (last_page.unchanged) entries[name] = *inodes_.confirmed(number);
    if (!entries.contains(name)) removed.push_back(name);
  }
  const auto set = [&](const std::string& name, const std::optional<Attr>& attr) {
    const auto child = path.child(name);
    if (!child) return void(inodes_.set_entry(*folder, name, attr));  // too deep to be opened
    const std::optional<Attr> old = set_entry(*folder, *child, attr, false);
    if (was_listed && !is_same_entry(old, attr)) observer_->entry_changed(*child, false);
    if (reports) differences.add(*child, old, attr);
    if (!attr) return;
    if (const auto file = files_.find(attr->id)) file->path = *child;
    writes_.named(*child, attr->id);
  };
  for (const std::string& name : removed) set(name, std::nullopt);
  for (auto entry = entries.begin(); entry != entries.end(); entry = entries.erase(entry)) {
    set(entry->first, entry->second);
    const Attr& attr = entry->second;
    update_file(attr, !was_watched || attr.is_hard_linked());
    if (attr.is_hard_linked())
      inodes_.set_links_watched(attr.id, last_page.watched && last_page.links_watched);
  }
  if (was_watched && !last_page.watched) {
    observer_->watch_lost(path);
    if (sink_ != nullptr) sink_->review_watches();
  }
  if (reports) sink_->happened(differences.events());
}

void CacheUpdater::end_listing() {
  --open_listings_;
  listed_weight_ = 0;
  incoming_.clear();
}

void CacheUpdater::apply_block(const msg::Block& block, uint64_t index) {
  const Attr attr = apply_fstat(block.attr);
  const auto file = files_.find(attr.id);
  const uint64_t start = std::min(attr.size, index * kPieceSize);
  if (!block.consistent || block.size() != std::min(kPieceSize, attr.size - start) ||
      (file && file->unanswered() > 0))
    return;
  blocks_.put(attr.id, {attr.stamp(), block.settled}, index, block.data);
  if (block.settled) disk_.put({block.attr.id, attr.stamp(), index}, block.data);
}

void CacheUpdater::invalidate(const FileId& id) {
  if (const auto file = files_.find(id)) {
    if (file->unanswered() > 0) file->conflicted = true;
    files_.back_up(*file);
  }
  blocks_.drop(id);
  observer_->file_changed(id, true);
}

// A listing that was cut off starts again from its first page.
void CacheUpdater::lose_connection() {
  incoming_.clear();
  listed_weight_ = 0;
  lose_watches();
  writes_.disconnected();
}

void CacheUpdater::lose_watches() {
  inodes_.expire_subtree({}, true);
  inodes_.expire_all();
  observer_->watch_lost({});
  ++watch_losses_;
  if (sink_ != nullptr) sink_->review_watches();
}

void CacheUpdater::keep_within_limit() {
  if (inodes_.weight() + (incoming_.empty() ? 0 : listed_weight_) <= kMaxTableWeight) return;
  inodes_.forget_listing({});
  lose_watches();
}

}  // namespace hermitfs
