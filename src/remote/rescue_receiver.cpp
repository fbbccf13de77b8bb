#include "remote/rescue_receiver.h"

#include "base/clock.h"
#include "base/text.h"
#include "tree/symlink_rule.h"
#include "wire/packer.h"

namespace hermitfs {
namespace {

constexpr size_t kMaxRescueNotes = 64 << 20;
constexpr std::string_view kRescueNotesHeader =
    "hermitfs rescue archive 1\n"
    "workspace/ holds what differed from the seed, or from a mirror's folder on the host. What it "
    "cannot show is listed here.\n\n";

Error rescue_violation(const std::string& what) { return {EPROTO, "the agent sent " + what}; }

// See Piece::holes.
bool has_sound_holes(const Piece& first) {
  uint64_t previous_end = 0;
  for (const ByteRange& hole : first.holes) {
    if (hole.offset <= previous_end || hole.offset >= first.size || hole.length == 0 ||
        hole.length >= first.size - hole.offset ||
        (hole.offset | hole.length) % kHoleAlignment != 0)
      return false;
    previous_end = hole.end();
  }
  return first.holes.empty() || (S_ISREG(first.mode) && first.size <= INT64_MAX);
}

}  // namespace

Status RescueReceiver::add(const Piece& piece) {
  const bool first = received_ == size_;
  if (first) TRY(check_first(piece));
  TRY(check_stretch(piece));
  if (first) {
    const bool was_seeded = TRY(pass_seeded_up_to(&piece.path));
    if (piece.unchanged)
      return was_seeded ? Status() : rescue_violation("\"unchanged\" for a path never seeded");
    if (piece.problem == 0) TRY(save(piece));
  }
  if (piece.problem != 0) return note_unreadable(piece);
  if (S_ISREG(piece.mode) || !first) TRY(archive_->write(piece.data));
  if (holes_.empty() || holes_.front().offset != received_) return {};
  received_ = holes_.front().end();
  TRY(archive_->skip(holes_.front().length));
  holes_.pop_front();
  return {};
}

Status RescueReceiver::check_first(const Piece& piece) {
  if (++paths_ > options_.max_entries)
    return Error{EFBIG, "it holds over " + std::to_string(options_.max_entries) + " paths"};
  // In this order, every folder above the last path has been announced.
  const RelPath folder = piece.path.parent();
  if (piece.path <= last_ || !folder.contains(last_) ||
      (folder == last_ && !last_is_folder_ && !last_.is_root()))
    return rescue_violation("paths out of order, or outside any folder");
  const bool whole_link = S_ISLNK(piece.mode) && piece.is_last() &&
                          piece.size <= RelPath::kMaxLength &&
                          piece.data.find('\0') == std::string::npos;
  if (!S_ISREG(piece.mode) && !whole_link && !(S_ISDIR(piece.mode) && piece.size == 0))
    return rescue_violation("what is no file, folder or symlink");
  if (!has_sound_holes(piece)) return rescue_violation("holes that do not fit their file");
  holes_.assign(piece.holes.begin(), piece.holes.end());
  last_ = piece.path;
  last_is_folder_ = S_ISDIR(piece.mode);
  size_ = piece.size;
  received_ = 0;
  return {};
}

// Each piece ends its path or brings some of it, so a stream cannot go on for ever.
Status RescueReceiver::check_stretch(const Piece& piece) {
  const uint64_t end = holes_.empty() ? size_ : holes_.front().offset;
  if (piece.path != last_ || piece.size != size_ || piece.offset != received_ ||
      piece.data.size() > end - received_ || (piece.data.empty() && !piece.is_last()) ||
      (piece.unchanged && (received_ > 0 || piece.problem != 0)))
    return rescue_violation("pieces that do not fit together");
  received_ = piece.is_last() ? size_ : received_ + piece.data.size();
  return {};
}

// What was seeded and comes before `path` (or the end, for null) has been deleted. True if `path`
// itself was seeded.
Result<bool> RescueReceiver::pass_seeded_up_to(const RelPath* path) {
  for (; const ManifestEntry* entry = seeded_.peek(); seeded_.pop()) {
    if (path != nullptr && entry->path >= *path) {
      const bool same = entry->path == *path;
      if (same) seeded_.pop();
      return same;
    }
    if (accounted_for_ && accounted_for_->contains(entry->path)) continue;
    accounted_for_ = entry->path;
    ++report_.deleted;
    TRY(note("deleted", entry->path));
  }
  return false;
}

Status RescueReceiver::save(const Piece& first) {
  ++report_.entries;
  RescueArchive::Member member{"workspace/" + first.path.str(), first.mode, first.mtime_ns};
  if (S_ISREG(first.mode)) member.size = first.size;
  member.holes = first.holes;
  if (S_ISLNK(first.mode)) {
    auto target = contained_target(first.path, first.data, root_path_);
    // Once unpacked, it would lead to the host's own files.
    if (!target) return note("link out of the workspace", first.path, first.data);
    member.target = std::move(*target);
  }
  return TRY(archive())->begin(member);
}

Status RescueReceiver::note_unreadable(const Piece& piece) {
  if (!report_.incomplete) report_.incomplete = unreadable(piece).within("the rescue is not whole");
  accounted_for_ = piece.path;
  return note("not read in full", piece.path);
}

Status RescueReceiver::note(std::string_view what, const RelPath& path, std::string_view detail) {
  notes_.append(what).append(": ").append(printable(path.str()));
  if (!detail.empty()) notes_.append(" -> ").append(printable(detail));
  notes_ += '\n';
  if (notes_.size() <= kMaxRescueNotes) return {};
  return Error{EFBIG, "the list of deleted, unreadable and outward paths is over 64 MiB"};
}

Result<RescueArchive*> RescueReceiver::archive() {
  if (!archive_) archive_ = TRY(RescueArchive::create(options_));
  return archive_.get();
}

Result<RescueReport> RescueReceiver::finish() {
  if (received_ != size_) return rescue_violation("only the start of a file");
  TRY(pass_seeded_up_to(nullptr));
  if (!archive_ && notes_.empty()) return report_;

  notes_.insert(0, kRescueNotesHeader);
  TRY(TRY(archive())->begin(
      {"hermitfs-rescue.txt", S_IFREG | 0644, wall_clock_ns(), notes_.size()}));
  TRY(archive_->write(notes_));
  report_.bytes = TRY(archive_->publish());
  report_.saved = true;
  return report_;
}

}  // namespace hermitfs
