#include "sync/apply.h"

#include <cstdio>

#include "base/blocks.h"
#include "sync/conflict_name.h"

namespace hermitfs::sync {
namespace {

Error changed_meanwhile() { return {kRaced, "it kept changing while it was synced"}; }

// What these codes say is that the tree is no longer as the plan had it.
Error as_race(Error error) {
  for (const int code : {ENOENT, ENOTDIR, EISDIR, EEXIST, ENOTEMPTY, ELOOP, ESTALE})
    if (error.code == code) return {kRaced, std::move(error.message)};
  return error;
}

bool only_retouches(const Step& step) { return step.expected.same_content(step.wanted); }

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

std::optional<Result<Node>> Applier::apply(const Step& step) {
  const UnlockedFolder unlocked(index_, step.path.parent());
  if (step.first) {
    abandon();
    so_far_ = keeper_ != nullptr ? keeper_->admit(step) : Status();
  }
  if (so_far_) so_far_ = add_piece(step);
  if (!so_far_) abandon();
  if (!step.last) return std::nullopt;

  const Result<Node> landed = so_far_ ? finish(step) : so_far_.error();
  abandon();
  return landed ? landed : as_race(landed.error());
}

Status Applier::add_piece(const Step& step) {
  if (!step.wanted.is_file() || only_retouches(step)) return {};
  if (step.first) draft_ = TRY(Draft::file_beside(tree_, step.path, step.wanted.mode));
  if (!draft_) return changed_meanwhile();
  return step.reuse ? copy_in(*step.reuse) : draft_->append(step.data);
}

Status Applier::copy_in(const Extent& extent) {
  const UniqueFd source = TRY(open_regular(tree_, extent.path));
  return for_each_block(source.get(), extent.offset, extent.length,
                        [this](std::string_view block) { return draft_->append(block); });
}

Result<Node> Applier::finish(const Step& step) {
  if (step.aside) {
    TRY(move_to_free_name(step.path, *step.aside));
    TRY(index_.examine(*step.aside));
    TRY(index_.examine(step.path));
    return Node();
  }
  // Sealed first, to leave little time between the look and the change.
  const Node wanted = draft_ ? TRY(draft_->seal(step.wanted)) : step.wanted;
  // For a new file, the rename that replaces nothing is guard enough.
  const bool is_new = draft_ && step.expected.absent();
  const Record old = is_new ? Record() : TRY(index_.examine(step.path));
  // New content beats a deletion, so there is no need to plan again for that.
  if (old.node != step.expected && !(old.node.absent() && draft_)) return changed_meanwhile();

  if (keeper_ != nullptr) TRY(keeper_->keep(step.path, old.node, wanted));
  displaced_ = false;
  Result<Node> landed = draft_ ? install_file(step.path, wanted, old) : change(step, old);
  if (!landed && keeper_ != nullptr && !displaced_) keeper_->cancel();
  return landed;
}

Result<Node> Applier::change(const Step& step, const Record& old) {
  if (only_retouches(step)) {
    const Attr attr = TRY(tree_.stat(step.path));
    if (!attr.is_file() || attr.links == 1) return retouch(step);
    // The file's other names keep their mode and time.
    draft_ = TRY(Draft::file_beside(tree_, step.path, step.wanted.mode));
    TRY(copy_in({.path = step.path, .length = step.wanted.size}));
    return install_file(step.path, TRY(draft_->seal(step.wanted)), old);
  }
  if (step.wanted.is_symlink()) return install_symlink(step, old);
  if (!old.node.absent()) TRY(remove(step.path, old));
  displaced_ = true;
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

Result<Node> Applier::install_file(const RelPath& path, const Node& sealed, const Record& old) {
  draft_->close(!old.node.absent());
  TRY(put_draft_at(path, old));
  displaced_ = true;
  index_.learn(path, sealed, TRY(tree_.stat(path)));
  return sealed;
}

Result<Node> Applier::install_symlink(const Step& step, const Record& old) {
  if (step.data.size() != step.wanted.size || Digest::of(step.data) != step.wanted.digest)
    return changed_meanwhile();
  draft_ = TRY(Draft::symlink_beside(tree_, step.path, step.data));
  TRY(put_draft_at(step.path, old));
  displaced_ = true;
  TRY(index_.examine(step.path));
  return step.wanted;
}

Status Applier::put_draft_at(const RelPath& path, const Record& old) {
  if (old.node.is_folder()) TRY(tree_.rmdir(path));
  if (!old.node.has_content()) {
    TRY(move_to_free_name(draft_->path(), path));
    draft_->was_moved();
    return {};
  }
  const Attr own = TRY(tree_.stat(draft_->path()));
  // An exchange lets a save that came after the last look be noticed, and put back.
  const Status exchanged = tree_.rename(draft_->path(), path, RENAME_EXCHANGE);
  if (exchanged.code() == EINVAL || exchanged.code() == ENOSYS)
    return tree_.rename(draft_->path(), path, 0);
  if (!exchanged || is_untouched(draft_->path(), old)) return exchanged;
  // The save has a draft's name until here, so another mirror that is reclaiming drafts at this
  // very moment could remove it.
  displaced_ = true;
  TRY(tree_.rename(draft_->path(), path, RENAME_EXCHANGE));
  displaced_ = false;
  // A second save, or another mirror, may have come between the two exchanges.
  if (!is_untouched(draft_->path(), {{.size = own.size, .mtime_ns = own.mtime_ns}, own.id}))
    TRY(keep_as_conflict(draft_->path(), path));
  return changed_meanwhile();
}

Status Applier::remove(const RelPath& path, const Record& old) {
  if (old.node.is_folder()) return tree_.rmdir(path);
  // Moved away first, for the same reason. On a full disk only the plain way may work.
  const RelPath displaced = TRY(draft_path_beside(path));
  if (!tree_.rename(path, displaced, 0)) return tree_.unlink(path);
  if (is_untouched(displaced, old)) return tree_.unlink(displaced);
  if (!move_to_free_name(displaced, path)) TRY(keep_as_conflict(displaced, path));
  return changed_meanwhile();
}

Status Applier::keep_as_conflict(const RelPath& displaced, const RelPath& path) {
  return move_to_free_name(displaced, TRY(conflict_path(path, Digest::of(displaced.str()).hex())));
}

Status Applier::move_to_free_name(const RelPath& from, const RelPath& to) {
  const Status moved = tree_.rename(from, to, RENAME_NOREPLACE);
  if (moved.code() != EINVAL && moved.code() != ENOSYS) return moved;
  // This filesystem knows no such flag, which leaves a moment between the look and the rename.
  if (tree_.stat(to).code() != ENOENT) return changed_meanwhile();
  return tree_.rename(from, to, 0);
}

bool Applier::is_untouched(const RelPath& displaced, const Record& old) {
  const Result<Attr> attr = tree_.stat(displaced);
  return attr && attr->id == old.id &&
         (!attr->is_file() || (attr->size == old.node.size && attr->mtime_ns == old.node.mtime_ns));
}

}  // namespace hermitfs::sync
