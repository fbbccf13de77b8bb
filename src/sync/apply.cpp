#include "sync/apply.h"

#include <fcntl.h>

#include "base/blocks.h"
#include "base/io.h"
#include "sync/swap.h"
#include "tree/ownership.h"

namespace hermitfs::sync {
namespace {

// An append is written twice: to the temporary file, then to the target. Past this size, a file
// that it would more than double is replaced instead.
constexpr uint64_t kLongestAppend = 64 << 20;

// These codes mean that the tree has changed since the plan was made.
Error as_race(Error error) {
  for (const int code : {ENOENT, ENOTDIR, EISDIR, EEXIST, ENOTEMPTY, ELOOP, ESTALE})
    if (error.code == code) return {kRaced, std::move(error.message)};
  return error;
}

bool is_metadata_only(const Delta& delta) { return delta.expected.same_content(delta.wanted); }

// Appending would change a file's other hard links too, or give new content its set-id bits.
bool may_grow_in_place(const Attr& attr, uint64_t new_size) {
  return attr.links == 1 && (attr.mode & (S_ISUID | S_ISGID)) == 0 && new_size > attr.size &&
         new_size - attr.size <= std::max(kLongestAppend, attr.size);
}

// Makes a read-only folder writable for its owner, until the destructor restores its mode.
class UnlockedFolder {
 public:
  UnlockedFolder(Index& index, RelPath folder) : tree_(index.tree()), folder_(std::move(folder)) {
    const Node& known = index.at(folder_).node;
    if (known.absent() || (known.mode & S_IWUSR) != 0) return;
    const Result<Attr> attr = tree_.stat(folder_);
    if (attr && attr->is_folder() &&
        tree_.change(folder_, {.mode = (attr->mode & 07777) | S_IWUSR}))
      mode_ = attr->mode & 07777;
  }
  UnlockedFolder(const UnlockedFolder&) = delete;
  UnlockedFolder& operator=(const UnlockedFolder&) = delete;
  ~UnlockedFolder() {
    if (mode_) std::ignore = tree_.change(folder_, {.mode = mode_});
  }

 private:
  PinnedTree& tree_;
  const RelPath folder_;
  std::optional<uint32_t> mode_;
};

}  // namespace

Status Applier::precheck(const Delta& first) {
  if (hooks_ != nullptr) TRY(hooks_->precheck(first));
  const Space space = TRY(tree_.space());
  if (space.blocks != 0 && first.new_bytes() > space.free_blocks * space.block_size)
    return os_error("it would not fit the disk", ENOSPC);
  if (!first.expected.is_file()) return {};
  Status unused = check_not_in_use(tree_, first.path);
  if (!unused) index_.note_writer(first.path);
  return unused;
}

std::optional<Outcome> Applier::apply(const Delta& delta, int model) {
  const UnlockedFolder unlocked(index_, delta.path.parent());
  if (delta.cancels()) {
    incoming_.erase(delta.path);
    return std::nullopt;
  }
  Incoming& incoming = incoming_[delta.path];
  if (delta.first) {
    incoming = {};
    incoming.so_far = begin(delta, model, incoming);
  }
  if (incoming.so_far) incoming.so_far = add_piece(delta, incoming);
  if (!incoming.so_far) incoming.temp.reset();
  if (!delta.last) return std::nullopt;

  const Result<Node> result = incoming.so_far ? finish(delta, incoming) : incoming.so_far.error();
  const bool split_hard_link = incoming.split_hard_link;
  incoming_.erase(delta.path);
  if (result) return Outcome{.result = *result, .split_hard_link = split_hard_link};
  if (result.code() == kInUse) index_.note_writer(delta.path);
  Error error = as_race(result.error());
  return Outcome{.code = error.code, .message = std::move(error.message)};
}

Status Applier::begin(const Delta& delta, int model, Incoming& incoming) {
  const bool needs_temp = delta.wanted.is_file() && !is_metadata_only(delta);
  if (needs_temp && delta.wanted.size >= kLargeFile)
    TRY(precheck(delta));
  else if (hooks_ != nullptr)
    TRY(hooks_->precheck(delta));
  if (!needs_temp) return {};

  incoming.temp = TRY(TempFile::file_beside(tree_, delta.path, delta.wanted.mode));
  if (model >= 0) {
    inherit_ownership(model, incoming.temp->fd());
  } else if (delta.expected.is_file()) {
    if (const auto old = open_regular(tree_, delta.path))
      inherit_ownership(old->get(), incoming.temp->fd());
  }
  if (!delta.appends) return {};
  const Content start = TRY(Content::open(tree_, delta.path));
  const Attr attr = TRY(tree_.stat_fd(start.fd()));
  if (!start.is_database() && may_grow_in_place(attr, delta.wanted.size) &&
      ::faccessat(AT_FDCWD, proc_path(start.fd()).c_str(), W_OK, 0) == 0)
    return incoming.temp->continue_from(start, delta.expected);
  return copy_in({.path = delta.path, .length = delta.expected.size}, incoming);
}

Status Applier::add_piece(const Delta& delta, Incoming& incoming) {
  if (!incoming.temp) return {};
  if (delta.hole > 0) return incoming.temp->append_hole(delta.hole), Status();
  if (!delta.reuse) return incoming.temp->append(delta.data);
  const bool is_first_reuse = !incoming.reused;
  TRY(copy_in(*delta.reuse, incoming));
  if (delta.moved && is_first_reuse) inherit_ownership(incoming.reused->fd(), incoming.temp->fd());
  return {};
}

// Copies from a local file. All deltas of one change reuse the same file, so it stays open.
Status Applier::copy_in(const Extent& extent, Incoming& incoming) {
  if (!incoming.reused) incoming.reused = TRY(Content::open(tree_, extent.path));
  TempFile& temp = *incoming.temp;
  return incoming.reused->for_each(
      extent.offset, extent.length, [&](std::string_view block) { return temp.append(block); },
      [&](uint64_t hole) { return temp.append_hole(hole), Status(); });
}

Result<Node> Applier::finish(const Delta& delta, Incoming& incoming) {
  if (delta.aside) return move_aside(delta);
  // Sealed first, to leave little time between the rescan and the change.
  Node wanted = incoming.temp ? TRY(incoming.temp->seal(delta.wanted)) : delta.wanted;
  // A new file needs no rescan, since its rename fails if the name is taken.
  const bool is_new = incoming.temp && delta.expected.absent();
  Record old = is_new ? Record() : TRY(index_.rescan(delta.path));
  if (old.node.kind == Kind::kBusyDatabase) return in_transaction();
  // New content beats a deletion, so a target that was deleted meanwhile is no race.
  if (old.node != delta.expected && !(old.node.absent() && incoming.temp))
    return changed_meanwhile();

  const bool has_other_names = old.node.is_file() && TRY(tree_.stat(delta.path)).links > 1;
  if (old.node.is_file() && (has_other_names || !is_metadata_only(delta)))
    TRY(prepare_to_displace(delta.path, old));
  if (has_other_names && is_metadata_only(delta)) {
    // Its other hard links must keep their mode and time, so this name gets a copy.
    incoming.temp = TRY(TempFile::file_beside(tree_, delta.path, wanted.mode));
    TRY(copy_in({.path = delta.path, .length = wanted.size}, incoming));
    inherit_ownership(incoming.reused->fd(), incoming.temp->fd());
    wanted = TRY(incoming.temp->seal(wanted));
  }
  TempFile* const temp = incoming.temp.get();
  incoming.split_hard_link = has_other_names && temp != nullptr;
  UniqueFd growing =
      temp != nullptr ? open_to_append(delta.path, *temp, old.node, wanted) : UniqueFd();
  if (temp != nullptr && temp->is_tail_only() && !growing) return changed_meanwhile();

  if (temp != nullptr && !growing && (delta.starts_writeback || !old.node.absent()))
    temp->start_writeback();
  if (hooks_ != nullptr)
    TRY(hooks_->before_change(delta.path, old.node, wanted, static_cast<bool>(growing)));
  Result<Node> result = growing ? append(delta.path, std::move(growing), old, wanted, incoming)
                        : temp != nullptr ? install_file(delta.path, wanted, old, incoming)
                                          : change(delta, old, incoming);
  if (!result && hooks_ != nullptr && !incoming.displaced) hooks_->cancel();
  if (hooks_ != nullptr) hooks_->after_change();
  return result;
}

Result<Node> Applier::move_aside(const Delta& delta) {
  Record old = TRY(index_.rescan(delta.path));
  if (old.node.kind == Kind::kBusyDatabase) return in_transaction();
  if (old.node.is_file()) TRY(prepare_to_displace(delta.path, old));
  TRY(move_to_free_name(tree_, delta.path, *delta.aside));
  TRY(index_.rescan(*delta.aside));
  TRY(index_.rescan(delta.path));
  return Node();
}

// Before a file leaves its name: checks that nobody writes to it, and checkpoints a database.
Status Applier::prepare_to_displace(const RelPath& path, Record& old) {
  TRY(check_not_in_use(tree_, path));
  if (!has_database_size(old.node.size) || !TRY(Content::open(tree_, path)).is_database())
    return {};
  TRY(close_database(tree_, path));
  const Record closed = TRY(index_.rescan(path));
  if (!closed.node.same_content(old.node)) return changed_meanwhile();
  old = closed;
  return {};
}

// Returns no descriptor if the file must be replaced instead.
UniqueFd Applier::open_to_append(const RelPath& path, const TempFile& temp, const Node& old,
                                 const Node& wanted) {
  if (!old.is_file() || old.size >= wanted.size) return {};
  if (!temp.is_tail_only()) {
    const Result<Digest> start = digest_file(temp.fd(), old.size);
    // A database is never appended to, since a reader could see half of a transaction.
    if (!start || *start != old.digest || starts_like_database(temp.fd())) return {};
  }
  Result<UniqueFd> file = tree_.open_fd(path, O_WRONLY | O_APPEND | O_NONBLOCK | O_NOCTTY);
  const Result<Attr> attr = file ? tree_.stat_fd(file->get()) : file.error();
  if (!attr || !attr->is_file() || attr->size != old.size || !may_grow_in_place(*attr, wanted.size))
    return {};
  return std::move(*file);
}

// `file` has O_APPEND, so a program that began to write since the rescan loses no bytes.
Result<Node> Applier::append(const RelPath& path, UniqueFd file, const Record& old,
                             const Node& wanted, Incoming& incoming) {
  TRY(check_unchanged(tree_, path, old));
  uint64_t size = old.node.size;
  const auto is_ours_alone = [&] {
    const Result<Attr> attr = tree_.stat_fd(file.get());
    return attr && attr->size == size;
  };
  const auto add_block = [&](std::string_view block) -> Status {
    for (ssize_t written = 0; !block.empty(); block.remove_prefix(written), size += written) {
      written = TEMP_FAILURE_RETRY(::write(file.get(), block.data(), block.size()));
      TRY(check_call(written, "write"));
    }
    return {};
  };
  const auto add_hole = [&](uint64_t length) -> Status {
    if (!is_ours_alone()) return changed_meanwhile();
    TRY(check_call(::ftruncate(file.get(), static_cast<off_t>(size + length)), "truncate"));
    size += length;
    return {};
  };
  const Status added = for_each_block(incoming.temp->fd(), old.node.size,
                                      wanted.size - old.node.size, add_block, add_hole);
  incoming.displaced = true;
  if (!is_ours_alone()) return changed_meanwhile();
  if (!added) {
    incoming.displaced = ::ftruncate(file.get(), static_cast<off_t>(old.node.size)) != 0;
    std::ignore = set_mode_and_time(tree_, file.get(), old.node);
    return added.error();
  }
  const Attr attr = TRY(set_mode_and_time(tree_, file.get(), wanted));
  ::sync_file_range(file.get(), static_cast<off_t>(old.node.size), 0, SYNC_FILE_RANGE_WRITE);
  Node result = wanted;
  result.mode = attr.mode & kSyncedModeBits;
  result.mtime_ns = attr.mtime_ns;
  // A program that has replaced or opened the file by now may never see these bytes, so its version
  // must not pass for their successor.
  file = UniqueFd();
  if (!check_untouched(tree_, path, {result, attr.id})) return changed_meanwhile();
  index_.put_written(path, result, attr);
  return result;
}

Result<Node> Applier::install_file(const RelPath& path, const Node& sealed, const Record& old,
                                   Incoming& incoming) {
  if (!old.node.is_file() && has_database_size(sealed.size) &&
      starts_like_database(incoming.temp->fd()))
    TRY(move_orphaned_side_files(tree_, path));
  TRY(swap_in(tree_, *incoming.temp, path, old, incoming.displaced));
  index_.put_written(path, sealed, TRY(tree_.stat(path)));
  return sealed;
}

Result<Node> Applier::change(const Delta& delta, const Record& old, Incoming& incoming) {
  if (is_metadata_only(delta)) return set_metadata(delta);
  if (delta.wanted.is_symlink()) {
    if (delta.data.size() != delta.wanted.size || Digest::of(delta.data) != delta.wanted.digest)
      return changed_meanwhile();
    incoming.temp = TRY(TempFile::symlink_beside(tree_, delta.path, delta.data));
    TRY(swap_in(tree_, *incoming.temp, delta.path, old, incoming.displaced));
    TRY(index_.rescan(delta.path));
    return delta.wanted;
  }
  if (!old.node.absent()) TRY(swap_out(tree_, delta.path, old));
  incoming.displaced = true;
  if (delta.wanted.is_folder()) {
    TRY(tree_.make(delta.path, S_IFDIR | delta.wanted.mode));
    return set_metadata(delta);
  }
  TRY(index_.rescan(delta.path));
  return Node();
}

Result<Node> Applier::set_metadata(const Delta& delta) {
  const Attr attr = TRY(tree_.stat(delta.path));
  AttrChange change;
  // A folder's set-group-id and sticky bits are not synced, so each side keeps its own.
  const uint32_t own_bits = attr.is_folder() ? attr.mode & (S_ISGID | S_ISVTX) : 0;
  if (!attr.is_symlink() && (attr.mode & kSyncedModeBits) != delta.wanted.mode)
    change.mode = own_bits | delta.wanted.mode;
  if (attr.is_file() && attr.mtime_ns != delta.wanted.mtime_ns)
    change.mtime_ns = delta.wanted.mtime_ns;
  if (change.mode || change.mtime_ns) TRY(tree_.change(delta.path, change));
  const Node result = TRY(index_.rescan(delta.path)).node;
  if (!result.same_content(delta.wanted)) return changed_meanwhile();
  return result;
}

}  // namespace hermitfs::sync
