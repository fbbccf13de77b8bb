#include "sync/apply.h"

#include <fcntl.h>

#include "base/blocks.h"
#include "base/io.h"
#include "sync/swap.h"
#include "tree/ownership.h"

namespace hermitfs::sync {
namespace {

// An append is written twice, to the draft and to the file. Past this size, a file that it would
// more than double is replaced instead.
constexpr uint64_t kLongestAppend = 64 << 20;

// What these codes say is that the tree is no longer as the plan had it.
Error as_race(Error error) {
  for (const int code : {ENOENT, ENOTDIR, EISDIR, EEXIST, ENOTEMPTY, ELOOP, ESTALE})
    if (error.code == code) return {kRaced, std::move(error.message)};
  return error;
}

bool only_retouches(const Step& step) { return step.expected.same_content(step.wanted); }

// Writing in place would change a file's other names too, and give new content its set-id bits.
bool may_grow_in_place(const Attr& attr, uint64_t new_size) {
  return attr.links == 1 && (attr.mode & (S_ISUID | S_ISGID)) == 0 && new_size > attr.size &&
         new_size - attr.size <= std::max(kLongestAppend, attr.size);
}

// While it lives, the owner may write in a folder whose mode says otherwise.
class UnlockedFolder {
 public:
  UnlockedFolder(Index& index, RelPath folder) : tree_(index.tree()), folder_(std::move(folder)) {
    const auto known = index.records().find(folder_);
    if (known == index.records().end() || (known->second.node.mode & S_IWUSR) != 0) return;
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

Status Applier::admit(const Step& first) {
  if (hooks_ != nullptr) TRY(hooks_->admit(first));
  const Space space = TRY(tree_.space());
  if (space.blocks != 0 && first.new_bytes() > space.free_blocks * space.block_size)
    return os_error("it would not fit the disk", ENOSPC);
  if (!first.expected.is_file()) return {};
  Status unused = check_not_in_use(tree_, first.path);
  if (!unused) index_.note_writer(first.path);
  return unused;
}

std::optional<Outcome> Applier::apply(const Step& step, int model) {
  const UnlockedFolder unlocked(index_, step.path.parent());
  if (step.cancels()) {
    incoming_.erase(step.path);
    return std::nullopt;
  }
  Incoming& incoming = incoming_[step.path];
  if (step.first) {
    incoming = {};
    incoming.so_far = begin(step, model, incoming);
  }
  if (incoming.so_far) incoming.so_far = add_piece(step, incoming);
  if (!incoming.so_far) incoming.draft.reset();
  if (!step.last) return std::nullopt;

  const Result<Node> landed = incoming.so_far ? finish(step, incoming) : incoming.so_far.error();
  const bool split_hard_link = incoming.split_hard_link;
  incoming_.erase(step.path);
  if (landed) return Outcome{.landed = *landed, .split_hard_link = split_hard_link};
  if (landed.code() == kInUse) index_.note_writer(step.path);
  Error error = as_race(landed.error());
  return Outcome{.code = error.code, .message = std::move(error.message)};
}

Status Applier::begin(const Step& step, int model, Incoming& incoming) {
  const bool needs_draft = step.wanted.is_file() && !only_retouches(step);
  if (needs_draft && step.wanted.size >= kLargeFile)
    TRY(admit(step));
  else if (hooks_ != nullptr)
    TRY(hooks_->admit(step));
  if (!needs_draft) return {};

  incoming.draft = TRY(Draft::file_beside(tree_, step.path, step.wanted.mode));
  if (model >= 0) {
    inherit_ownership(model, incoming.draft->fd());
  } else if (step.expected.is_file()) {
    if (const auto old = open_regular(tree_, step.path))
      inherit_ownership(old->get(), incoming.draft->fd());
  }
  if (!step.appends) return {};
  const Content start = TRY(Content::open(tree_, step.path));
  const Attr attr = TRY(tree_.stat_fd(start.fd()));
  if (!start.is_database() && may_grow_in_place(attr, step.wanted.size) &&
      ::faccessat(AT_FDCWD, proc_path(start.fd()).c_str(), W_OK, 0) == 0)
    return incoming.draft->continue_from(start, step.expected);
  return copy_in({.path = step.path, .length = step.expected.size}, incoming);
}

Status Applier::add_piece(const Step& step, Incoming& incoming) {
  if (!incoming.draft) return {};
  if (step.hole > 0) return incoming.draft->append_hole(step.hole), Status();
  if (!step.reuse) return incoming.draft->append(step.data);
  const bool is_first_reuse = !incoming.reused;
  TRY(copy_in(*step.reuse, incoming));
  if (step.moved && is_first_reuse) inherit_ownership(incoming.reused->fd(), incoming.draft->fd());
  return {};
}

// All pieces of one change reuse the same file.
Status Applier::copy_in(const Extent& extent, Incoming& incoming) {
  if (!incoming.reused) incoming.reused = TRY(Content::open(tree_, extent.path));
  Draft& draft = *incoming.draft;
  return incoming.reused->for_each(
      extent.offset, extent.length, [&](std::string_view block) { return draft.append(block); },
      [&](uint64_t hole) { return draft.append_hole(hole), Status(); });
}

Result<Node> Applier::finish(const Step& step, Incoming& incoming) {
  if (step.aside) return move_aside(step);
  // Sealed first, to leave little time between the look and the change.
  Node wanted = incoming.draft ? TRY(incoming.draft->seal(step.wanted)) : step.wanted;
  if (incoming.draft && step.moved) incoming.draft->start_writeback();
  // For a new file, the rename that replaces nothing is guard enough.
  const bool is_new = incoming.draft && step.expected.absent();
  Record old = is_new ? Record() : TRY(index_.examine(step.path));
  if (old.node.kind == Kind::kBusyDatabase) return Error{kInUse, "a transaction is writing to it"};
  // New content beats a deletion, so there is no need to plan again for that.
  if (old.node != step.expected && !(old.node.absent() && incoming.draft))
    return changed_meanwhile();

  const bool has_other_names = old.node.is_file() && TRY(tree_.stat(step.path)).links > 1;
  if (old.node.is_file() && (has_other_names || !only_retouches(step)))
    TRY(release(step.path, old));
  if (has_other_names && only_retouches(step)) {
    // Those names keep their mode and time, so this one gets a copy.
    incoming.draft = TRY(Draft::file_beside(tree_, step.path, wanted.mode));
    TRY(copy_in({.path = step.path, .length = wanted.size}, incoming));
    inherit_ownership(incoming.reused->fd(), incoming.draft->fd());
    wanted = TRY(incoming.draft->seal(wanted));
  }
  Draft* const draft = incoming.draft.get();
  incoming.split_hard_link = has_other_names && draft != nullptr;
  const UniqueFd growing =
      draft != nullptr ? open_to_append(step.path, *draft, old.node, wanted) : UniqueFd();
  if (draft != nullptr && draft->is_tail_only() && !growing) return changed_meanwhile();

  if (hooks_ != nullptr) TRY(hooks_->keep(step.path, old.node, wanted, static_cast<bool>(growing)));
  Result<Node> landed = growing ? append(step.path, growing.get(), old.node, wanted, incoming)
                        : draft != nullptr ? install_file(step.path, wanted, old, incoming)
                                           : change(step, old, incoming);
  if (!landed && hooks_ != nullptr && !incoming.displaced) hooks_->cancel();
  return landed;
}

Result<Node> Applier::move_aside(const Step& step) {
  Record old = TRY(index_.examine(step.path));
  if (old.node.kind == Kind::kBusyDatabase) return Error{kInUse, "a transaction is writing to it"};
  if (old.node.is_file()) TRY(release(step.path, old));
  TRY(move_to_free_name(tree_, step.path, *step.aside));
  TRY(index_.examine(*step.aside));
  TRY(index_.examine(step.path));
  return Node();
}

// Makes sure that the file may leave its name, and that it holds all of `old`'s content by itself.
Status Applier::release(const RelPath& path, Record& old) {
  TRY(check_not_in_use(tree_, path));
  if (!has_database_size(old.node.size) || !TRY(Content::open(tree_, path)).is_database())
    return {};
  TRY(close_database(tree_, path));
  const Record closed = TRY(index_.examine(path));
  if (!closed.node.same_content(old.node)) return changed_meanwhile();
  old = closed;
  return {};
}

// No descriptor if the draft is to replace the file instead.
UniqueFd Applier::open_to_append(const RelPath& path, const Draft& draft, const Node& old,
                                 const Node& wanted) {
  if (!old.is_file() || old.size >= wanted.size) return {};
  if (!draft.is_tail_only()) {
    const Result<Digest> start = digest_file(draft.fd(), old.size);
    // Half of a database is no committed state.
    if (!start || *start != old.digest || starts_like_database(draft.fd())) return {};
  }
  Result<UniqueFd> file = tree_.open_fd(path, O_WRONLY | O_APPEND | O_NONBLOCK | O_NOCTTY);
  const Result<Attr> attr = file ? tree_.stat_fd(file->get()) : file.error();
  if (!attr || !attr->is_file() || attr->size != old.size || !may_grow_in_place(*attr, wanted.size))
    return {};
  return std::move(*file);
}

// With O_APPEND, a rival that came since the last look has none of its bytes overwritten.
Result<Node> Applier::append(const RelPath& path, int file, const Node& old, const Node& wanted,
                             Incoming& incoming) {
  uint64_t size = old.size;
  const auto is_ours_alone = [&] {
    const Result<Attr> attr = tree_.stat_fd(file);
    return attr && attr->size == size;
  };
  const auto add_block = [&](std::string_view block) -> Status {
    for (ssize_t written = 0; !block.empty(); block.remove_prefix(written), size += written) {
      written = TEMP_FAILURE_RETRY(::write(file, block.data(), block.size()));
      TRY(check_call(written, "write"));
    }
    return {};
  };
  const auto add_hole = [&](uint64_t length) -> Status {
    if (!is_ours_alone()) return changed_meanwhile();
    TRY(check_call(::ftruncate(file, static_cast<off_t>(size + length)), "truncate"));
    size += length;
    return {};
  };
  const Status added =
      for_each_block(incoming.draft->fd(), old.size, wanted.size - old.size, add_block, add_hole);
  incoming.displaced = true;
  if (!is_ours_alone()) return changed_meanwhile();
  if (!added) {
    incoming.displaced = ::ftruncate(file, static_cast<off_t>(old.size)) != 0;
    std::ignore = set_mode_and_time(tree_, file, old);
    return added.error();
  }
  const Attr attr = TRY(set_mode_and_time(tree_, file, wanted));
  Node landed = wanted;
  landed.mode = attr.mode & kCarriedModeBits;
  landed.mtime_ns = attr.mtime_ns;
  index_.learn(path, landed, attr);
  return landed;
}

Result<Node> Applier::install_file(const RelPath& path, const Node& sealed, const Record& old,
                                   Incoming& incoming) {
  if (!old.node.is_file() && has_database_size(sealed.size) &&
      starts_like_database(incoming.draft->fd()))
    TRY(move_orphaned_side_files(tree_, path));
  TRY(swap_in(tree_, *incoming.draft, path, old, incoming.displaced));
  index_.learn(path, sealed, TRY(tree_.stat(path)));
  return sealed;
}

Result<Node> Applier::change(const Step& step, const Record& old, Incoming& incoming) {
  if (only_retouches(step)) return retouch(step);
  if (step.wanted.is_symlink()) {
    if (step.data.size() != step.wanted.size || Digest::of(step.data) != step.wanted.digest)
      return changed_meanwhile();
    incoming.draft = TRY(Draft::symlink_beside(tree_, step.path, step.data));
    TRY(swap_in(tree_, *incoming.draft, step.path, old, incoming.displaced));
    TRY(index_.examine(step.path));
    return step.wanted;
  }
  if (!old.node.absent()) TRY(swap_out(tree_, step.path, old));
  incoming.displaced = true;
  if (step.wanted.is_folder()) {
    TRY(tree_.make(step.path, S_IFDIR | step.wanted.mode));
    return retouch(step);
  }
  TRY(index_.examine(step.path));
  return Node();
}

Result<Node> Applier::retouch(const Step& step) {
  const Attr attr = TRY(tree_.stat(step.path));
  AttrChange change;
  // A folder's set-group-id bit is this side's own business.
  const uint32_t own_bits = attr.is_folder() ? attr.mode & (S_ISGID | S_ISVTX) : 0;
  if (!attr.is_symlink() && (attr.mode & kCarriedModeBits) != step.wanted.mode)
    change.mode = own_bits | step.wanted.mode;
  if (attr.is_file() && attr.mtime_ns != step.wanted.mtime_ns)
    change.mtime_ns = step.wanted.mtime_ns;
  if (change.mode || change.mtime_ns) TRY(tree_.change(step.path, change));
  const Node landed = TRY(index_.examine(step.path)).node;
  if (!landed.same_content(step.wanted)) return changed_meanwhile();
  return landed;
}

}  // namespace hermitfs::sync
