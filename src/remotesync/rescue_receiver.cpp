#include "remotesync/rescue_receiver.h"

#include "base/clock.h"
#include "base/text.h"
#include "policy/symlink_rule.h"
#include "sync/diff.h"

namespace hermitfs {
namespace {

constexpr size_t kMaxRescueNotes = 64 << 20;
constexpr std::string_view kRescueNotesHeader =
    "hermitfs rescue archive 1\n"
    "workspace/ holds what differed from the seed, or from a mirror's folder on the host. What it "
    "cannot show is listed here. Folders of dependencies and caches that the sandbox made are not "
    "saved.\n\n";

Error rescue_violation(const std::string& what) { return {EPROTO, "the agent sent " + what}; }

}  // namespace

Status RescueReceiver::apply(std::vector<sync::Delta> deltas) {
  for (const sync::Delta& delta : deltas) {
    if (delta.first) TRY(begin(delta));
    if (!delta.first || delta.wanted.is_file()) TRY(write(delta));
  }
  return {};
}

Status RescueReceiver::begin(const sync::Delta& first) {
  if (++paths_ > options_.max_entries)
    return Error{EFBIG, "it holds over " + std::to_string(options_.max_entries) + " paths"};
  const sync::Node& node = first.wanted;
  const bool is_unreadable = node.kind == sync::Kind::kUnreadable;
  const bool was_whole = std::exchange(missing_, 0) == 0;
  const bool breaks_off = is_unreadable && first.path == last_;
  if (!breaks_off && (!was_whole || first.path <= last_))
    return rescue_violation("paths out of order");
  last_ = first.path;
  if (node.absent()) {
    ++report_.deleted;
    return note("deleted", first.path);
  }
  if (!is_unreadable) return save(first);
  if (!report_.incomplete)
    report_.incomplete = sync::describe_unreadable(first).within("the rescue is not whole");
  return note("not read in full", first.path);
}

Status RescueReceiver::save(const sync::Delta& first) {
  const sync::Node& node = first.wanted;
  if (last_leaf_ && last_leaf_->contains(first.path))
    return rescue_violation("a path below what is no folder");
  const bool is_target =
      first.data.size() <= RelPath::kMaxLength && first.data.find('\0') == std::string::npos;
  if (!node.is_syncable() || (node.is_symlink() && !is_target))
    return rescue_violation("what is no file, folder or symlink");
  if (!node.is_folder()) last_leaf_ = first.path;
  ++report_.entries;

  RescueArchive::Member member{"workspace/" + first.path.str(), node.file_mode(), node.mtime_ns};
  if (node.is_file()) {
    member.size = missing_ = node.size;
    member.holes = first.holes;
  } else if (node.is_symlink()) {
    auto target = contained_target(first.path, first.data, root_path_);
    // Once unpacked, it would lead to the host's own files.
    if (!target) return note("link out of the workspace", first.path, first.data);
    member.target = std::move(*target);
  }
  return TRY(archive())->begin(std::move(member));
}

// Each later delta must bring some of the file, so that a stream cannot go on for ever.
Status RescueReceiver::write(const sync::Delta& delta) {
  if (delta.path != last_ || delta.hole > missing_ || delta.data.size() > missing_ - delta.hole ||
      (!delta.first && delta.hole == 0 && delta.data.empty()))
    return rescue_violation("pieces that do not fit together");
  missing_ -= delta.hole + delta.data.size();
  TRY(archive_->skip(delta.hole));
  return archive_->write(delta.data);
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
  if (missing_ > 0) return rescue_violation("only the start of a file");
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
