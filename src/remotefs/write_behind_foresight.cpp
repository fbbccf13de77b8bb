// The part of WriteBehind that decides which changes are deferred, and shows what they will do.

#include <algorithm>
#include <array>
#include <cstdio>

#include "base/maps.h"
#include "base/text.h"
#include "remotefs/write_behind.h"
#include "tree/temp_name.h"

namespace hermitfs {
namespace {

using PathKind = msg::PathOp::Kind;

// A folder counts as one that the sandbox is changing for this long after its last change.
constexpr auto kDisturbedTime = 1s;
constexpr size_t kMaxDisturbedFolders = 4096;
// With less left than this, the disk is nearly full. It is several times what a window can take.
constexpr uint64_t kLeastFreeBytes = 32 << 20;
constexpr uint64_t kLeastFreeFiles = 2 * kMaxDeferred;

bool has_room_to_spare(const Space& space) {
  return space.block_size > 0 && space.available_blocks >= kLeastFreeBytes / space.block_size &&
         (space.files == 0 || space.free_files >= kLeastFreeFiles);
}

bool allows_new_names(const WriteBehind::Place& place) {
  return is_sure_to_allow(place.folder, S_IWUSR | S_IXUSR);
}

}  // namespace

bool is_lock_name(std::string_view name) {
  using namespace std::string_view_literals;
  constexpr std::array kEndings = {".lck"sv, ".pid"sv, ".swp"sv, "-journal"sv, "-wal"sv, "-shm"sv};
  constexpr std::array kWords = {"lock"sv, "locked"sv, "lockfile"sv, "lockdir"sv, "mutex"sv};
  const std::string lower = to_lower(name);
  if (lower.starts_with(".#") ||
      std::ranges::any_of(kEndings, [&](auto ending) { return lower.ends_with(ending); }))
    return true;
  for (size_t start = 0; start < lower.size();) {
    const size_t end = std::min(lower.find_first_of(".-_~ ", start), lower.size());
    if (std::ranges::count(kWords, std::string_view(lower).substr(start, end - start)) > 0)
      return true;
    start = end + 1;
  }
  return false;
}

void WriteBehind::note(const msg::Changes& event) {
  assume_locked();
  const auto now = Clock::now();
  for (const msg::Change& change : event.changes) {
    const auto number = state_.inodes.resolve(change.path);
    const Attr* known = number ? state_.inodes.confirmed(*number) : nullptr;
    if (known == nullptr && !change.attr) {
      if (!change.renamed) continue;  // otherwise it came and went
    } else if (known != nullptr && change.attr) {
      const Attr attr = state_.inodes.from_agent(*change.attr);
      if (attr.is_same(known->id, known->mode) &&
          (attr.is_folder() || (attr.stamp() == known->stamp() && !change.written)))
        continue;
    }
    disturbed_[change.path.parent()] = now;
    state_.foreseen.touch(change.path.parent(), state_.link.remote_clock_ns());
  }
  if (disturbed_.size() <= kMaxDisturbedFolders) return;
  std::erase_if(disturbed_,
                [&](const auto& folder) { return now - folder.second > kDisturbedTime; });
  if (disturbed_.size() <= kMaxDisturbedFolders / 2) return;
  disturbed_.clear();
  all_disturbed_ = now;
}

bool WriteBehind::is_ready() const {
  assume_locked();
  return options_.defers && journal_.refused() == 0 && !is_resending_ &&
         state_.link.connection() != 0 && has_room_to_spare(state_.updater.space());
}

// Whether the host knows the folder's entries, and nobody else is changing them.
bool WriteBehind::is_quiet(const RelPath& folder) const {
  const Clock::time_point* disturbed = find_ptr(disturbed_, folder);
  if (Clock::now() - std::max(all_disturbed_, disturbed ? *disturbed : all_disturbed_) <
      kDisturbedTime)
    return false;
  if (state_.foreseen.is_new(folder)) return true;
  // Nothing is known of the room on another filesystem.
  const InodeTable::Folder* listing = state_.inodes.listing(folder);
  return listing != nullptr && listing->watched &&
         state_.inodes.current(*state_.inodes.resolve(folder)).id.device == 0;
}

bool WriteBehind::is_empty(const RelPath& folder) const {
  if (!is_quiet(folder)) return false;
  std::vector<Entry> entries;
  if (!state_.foreseen.is_new(folder))
    for (const auto& [name, number] : state_.inodes.listing(folder)->entries)
      entries.push_back({name});
  state_.foreseen.lay_over(folder, entries);
  const auto& creating = state_.inodes.pending_names();
  const auto next = creating.upper_bound(folder);
  return entries.empty() && (next == creating.end() || !folder.contains(next->first));
}

bool WriteBehind::can_foresee(const OpenFile& file) const {
  assume_locked();
  const std::optional<RelPath>& path = file.name();
  return is_ready() && unanswered_.size() < kMaxDeferred && path && is_quiet(path->parent()) &&
         file.unanswered() == file.deferred && !file.conflicted &&
         !state_.writes.loss(*path, file.id) &&
         std::ranges::none_of(file.handles, [](const auto& handle) {
           return handle->redirected || handle->caught_by_restart;
         });
}

std::optional<WriteBehind::Place> WriteBehind::survey(const RelPath& path) const {
  assume_locked();
  const RelPath parent = path.parent();
  // A temporary name of ours is for a move from the host, whose original goes once that is done.
  if (!is_ready() || unanswered_.size() >= kMaxDeferred || path.is_root() ||
      is_lock_name(path.name()) || is_temp_name(path.name()) || !is_quiet(parent) ||
      state_.inodes.pending_names().contains(path) || state_.writes.loss_by_name(path))
    return std::nullopt;
  const auto foreseen_folder = state_.foreseen.find(parent);
  if (foreseen_folder && !(*foreseen_folder && (*foreseen_folder)->is_folder()))
    return std::nullopt;
  Place place{path, foreseen_folder ? **foreseen_folder
                                    : state_.inodes.current(*state_.inodes.resolve(parent))};

  if (const auto foreseen = state_.foreseen.find(path)) {
    if (*foreseen) place.entry = **foreseen;
  } else if (const auto number = state_.inodes.resolve(path)) {
    if (!state_.inodes.is_fresh(*state_.inodes.listing(parent), *number, Clock::now()))
      return std::nullopt;
    place.entry = state_.inodes.current(*number);
  }
  if (!place.entry) return place;
  const Attr& entry = *place.entry;
  if (entry.problem != 0) return std::nullopt;
  if (entry.is_folder() || (entry.is_symlink() && entry.links == 1)) return place;
  const auto file = state_.files.find(entry.id);
  if (!entry.is_file() || state_.writes.loss(path, entry.id) ||
      (file && (file->unanswered() > file->deferred || file->conflicted)))
    return std::nullopt;
  return place;
}

bool WriteBehind::will_succeed(const msg::PathOp& request, const Place& to,
                               const std::optional<Place>& from) const {
  const std::optional<Attr>& entry = to.entry;
  const Attr* source = from && from->entry ? &*from->entry : nullptr;
  if (source != nullptr && source->size > kLargestFile) return false;
  switch (request.kind) {
    case PathKind::kMake:
      return allows_new_names(to) && !entry && S_ISDIR(request.mode);
    case PathKind::kSymlink:
      return allows_new_names(to) && !entry && !request.target.empty() &&
             request.target.size() < 1024;  // the least that a common filesystem takes
    case PathKind::kLink:
      return allows_new_names(to) && !entry && source && source->is_file() && source->owned &&
             source->links < 1000;
    case PathKind::kUnlink:
      return allows_new_names(to) && entry && !entry->is_folder();
    case PathKind::kRmdir:
      return allows_new_names(to) && entry && entry->is_folder() && is_empty(to.path);
    case PathKind::kRename:
      if (!source || source->is_folder() || !allows_new_names(to) || !allows_new_names(*from))
        return false;
      if (!entry) return (request.mode & ~RENAME_NOREPLACE) == 0;
      return request.mode == 0 && !entry->is_folder() && entry->links == 1 &&
             entry->id != source->id;
    case PathKind::kChange:
      return entry && entry->owned && !request.change.size && !request.change.xattr &&
             !(entry->is_symlink() && request.change.mode);
    case PathKind::kInherit:
      return entry && entry->is_file() && source && source->xattr_digest == 0;
  }
  return false;
}

msg::Expected WriteBehind::expect(const Attr& file) const {
  if (const auto open = state_.files.find(file.id); open && open->deferred > 0)
    return {.left_by = open->last_deferred};
  msg::Seen seen = msg::Seen::of(file);
  seen.id = state_.inodes.sandbox_id(file.id).value_or(file.id);
  return {.seen = seen};
}

msg::Expected WriteBehind::expect(const Place& place) const {
  if (!place.entry) return {};
  const uint64_t earlier = state_.foreseen.changed_by(place.path);
  return place.entry->is_symlink() && earlier != 0 ? msg::Expected{earlier} : expect(*place.entry);
}

void WriteBehind::add_needs(const RelPath& path, msg::Deferred& change) const {
  for (const RelPath& name : {path, path.parent()})
    if (const uint64_t earlier = state_.foreseen.changed_by(name)) change.needs.push_back(earlier);
}

void WriteBehind::set_name(const Place& place, const std::optional<Attr>& attr, uint64_t serial) {
  const RelPath parent = place.path.parent();
  const bool gains_folder = attr && attr->is_folder();
  Attr folder = place.folder;
  folder.mtime_ns = folder.ctime_ns = state_.link.remote_clock_ns();
  // Some filesystems give every folder one link.
  if (gains_folder && folder.links > 1) ++folder.links;
  if (place.entry && place.entry->is_folder() && folder.links > 2) --folder.links;
  state_.foreseen.set_folder(parent, folder, serial);
  state_.foreseen.set(place.path, attr, serial, gains_folder);
  state_.updater.observer().entry_changed(place.path, true);
}

void WriteBehind::foresee(const msg::PathOp& request, const Place& to,
                          const std::optional<Place>& from, uint64_t serial) {
  const int64_t now = state_.link.remote_clock_ns();
  const auto changed = [&](Attr attr, int links, const AttrChange& change) REQUIRES(state_.mutex) {
    Attr& foreseen = attr.is_file() ? state_.inodes.pending(attr.id) : attr;
    foreseen.links += links;
    foresee_change(foreseen, change, now);
    return foreseen;
  };
  const auto rename_file = [&](const Attr& attr, const RelPath& old_name,
                               const std::optional<RelPath>& new_name) REQUIRES(state_.mutex) {
    const auto file = attr.is_file() ? state_.files.find(attr.id) : nullptr;
    if (file && (new_name || file->foreseen_path == old_name)) file->foreseen_path = new_name;
  };
  switch (request.kind) {
    case PathKind::kMake:
    case PathKind::kSymlink:
      return set_name({to.path, to.folder}, to.entry, serial);
    case PathKind::kUnlink:
    case PathKind::kRmdir:
      rename_file(changed(*to.entry, -1, {}), to.path, std::nullopt);
      return set_name(to, std::nullopt, serial);
    case PathKind::kLink:
      rename_file(*from->entry, from->path, to.path);
      return set_name(to, changed(*from->entry, 1, {}), serial);
    case PathKind::kRename:
      if (to.entry) rename_file(changed(*to.entry, -1, {}), to.path, std::nullopt);
      rename_file(*from->entry, from->path, to.path);
      set_name(*from, std::nullopt, serial);
      return set_name(to, changed(*from->entry, 0, {}), serial);
    case PathKind::kChange:
    case PathKind::kInherit:
      return state_.foreseen.set(to.path, changed(*to.entry, 0, request.change), serial);
  }
}

Result<bool> WriteBehind::defer(Lock& lock, msg::PathOp request) {
  assume_locked();
  if (!is_ready() || is_lock_name(request.path.name())) return false;
  std::vector<RelPath> paths{request.path};
  if (request.from) paths.push_back(*request.from);
  Permit credit = TRY(prepare(lock, 0, paths));
  if (request.kind == PathKind::kRmdir && !state_.foreseen.is_new(request.path))
    std::ignore = state_.lister.folder(lock, request.path);
  const std::optional<Place> to = survey(request.path);
  const std::optional<Place> from = request.from ? survey(*request.from) : std::nullopt;
  if (!to || !will_succeed(request, *to, from)) return false;

  const bool moves = request.kind == PathKind::kRename || request.kind == PathKind::kLink;
  if (request.kind == PathKind::kRename)
    request.unflushed = state_.writes.unflushed(from->entry->id);
  msg::Deferred change{.target = expect(*to), .path_op = request};
  if (moves) change.source = expect(*from);
  if (to->entry && to->entry->is_folder()) change.needs = state_.foreseen.changes_in(to->path);
  for (const RelPath& path : paths) add_needs(path, change);
  if (!store(change)) return false;
  const uint64_t serial = change.serial;

  // Like a write, the change counts for each of its files until it is answered.
  std::vector<std::shared_ptr<OpenFile>> files;
  for (const Place* place : {&*to, moves ? &*from : nullptr}) {
    if (place == nullptr || !place->entry || !place->entry->is_file()) continue;
    const auto& file = files.emplace_back(state_.files.open(*place->entry));
    file->path = file->foreseen_path = place->path;
    if (request.kind == PathKind::kUnlink || (moves && place == &*to))
      state_.files.hold_open(*file);
    follow(*file, serial);
    ++file->sent;
  }
  Place made = *to;
  if (request.kind == PathKind::kMake || request.kind == PathKind::kSymlink)
    made.entry = foresee_new_entry(request, to->folder);
  foresee(request, made, from, serial);

  send(std::move(change), std::move(credit),
       [this, request, files, entry = made.entry](msg::DeferredOutcome outcome)
           REQUIRES(state_.mutex) { finish_path_op(request, files, entry, std::move(outcome)); });
  return true;
}

Attr WriteBehind::foresee_new_entry(const msg::PathOp& request, const Attr& folder) {
  const int64_t now = state_.link.remote_clock_ns();
  const bool is_folder = request.kind == PathKind::kMake;
  const uint32_t folder_mode = S_IFDIR | (request.mode & (ACCESSPERMS | S_ISVTX));
  return {.id = state_.inodes.provisional_id(),
          .mode = is_folder ? folder_mode | (folder.mode & S_ISGID) : S_IFLNK | ACCESSPERMS,
          .links = is_folder ? std::min(folder.links, 2U) : 1,
          .size = is_folder ? 4096 : request.target.size(),
          .atime_ns = now,
          .mtime_ns = now,
          .ctime_ns = now,
          .owned = true,
          .target = request.target};
}

void WriteBehind::finish_path_op(const msg::PathOp& request,
                                 const std::vector<std::shared_ptr<OpenFile>>& files,
                                 const std::optional<Attr>& entry, msg::DeferredOutcome outcome) {
  for (const auto& file : files) before_answer(*file, outcome);
  if (outcome.refusal == 0 && outcome.left) {
    const FileId real = state_.inodes.from_agent({.id = outcome.left->id}).id;
    if (request.kind == PathKind::kMake || request.kind == PathKind::kSymlink)
      state_.foreseen.keep_id(real, *entry);
    if (request.kind == PathKind::kRmdir || request.kind == PathKind::kUnlink)
      state_.foreseen.forget_id(real);
  }
  const bool as_foreseen = outcome.effects.has_value();
  if (outcome.refusal == 0)
    std::ignore = state_.apply(request, std::move(outcome.effects).value_or(msg::Effects{}), false);
  // The folder may be someone else's, with entries of its own.
  if (!as_foreseen && request.kind == PathKind::kMake)
    state_.updater.observer().watch_lost(request.path);
  for (const auto& file : files) {
    if (!as_foreseen) state_.updater.invalidate(file->id);
    state_.count_answer(*file);
  }
}

}  // namespace hermitfs
