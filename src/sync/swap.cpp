#include "sync/swap.h"

#include <cstdio>

#include "sync/conflict_name.h"
#include "sync/writers.h"

namespace hermitfs::sync {
namespace {

Status keep_as_conflict(PinnedTree& tree, const RelPath& displaced, const RelPath& path) {
  return move_to_free_name(tree, displaced, TRY(unique_conflict_path(path)));
}

}  // namespace

Status check_not_in_use(PinnedTree& tree, const RelPath& path) {
  if (has_writer(tree, path)) return Error{kInUse, "a program has it open for writing"};
  return {};
}

Status check_unchanged(PinnedTree& tree, const RelPath& path, const Index::Record& known) {
  const Result<Attr> attr = tree.stat(path);
  const bool same = attr && attr->id == known.id &&
                    (!attr->is_file() ||
                     (attr->size == known.node.size && attr->mtime_ns == known.node.mtime_ns));
  return same ? Status() : changed_meanwhile();
}

// Writers are checked first: one that closes the file in between has changed its size or time.
Status check_untouched(PinnedTree& tree, const RelPath& path, const Index::Record& known) {
  TRY(check_not_in_use(tree, path));
  return check_unchanged(tree, path, known);
}

Status swap_in(PinnedTree& tree, TempFile& temp, const RelPath& path, const Index::Record& old,
               bool& displaced) {
  if (old.node.is_folder()) TRY(tree.rmdir(path));
  if (!old.node.has_content()) {
    temp.close();
    TRY(move_to_free_name(tree, temp.path(), path));
    temp.was_moved();
    displaced = true;
    return {};
  }
  const SwapLock lock(tree);
  temp.close();
  const Attr own = TRY(tree.stat(temp.path()));
  Status exchanged = tree.rename(temp.path(), path, RENAME_EXCHANGE);
  const bool can_exchange = exchanged.code() != EINVAL && exchanged.code() != ENOSYS;
  if (!can_exchange) exchanged = tree.rename(temp.path(), path, 0);
  TRY(exchanged);
  displaced = true;
  Status untouched = can_exchange ? check_untouched(tree, temp.path(), old) : Status();
  if (untouched) return {};

  // From here on the temporary name may hold a user's work, which must outlive every failure.
  temp.was_moved();
  if (tree.rename(temp.path(), path, RENAME_EXCHANGE)) {
    displaced = false;
    // A second save, or another mirror, may have come between the two exchanges.
    const Index::Record ours{{.size = own.size, .mtime_ns = own.mtime_ns}, own.id};
    if (check_untouched(tree, temp.path(), ours)) {
      std::ignore = tree.unlink(temp.path());
      return untouched;
    }
  }
  TRY(keep_as_conflict(tree, temp.path(), path));
  return changed_meanwhile();
}

Status swap_out(PinnedTree& tree, const RelPath& path, const Index::Record& old) {
  if (old.node.is_folder()) return tree.rmdir(path);
  const SwapLock lock(tree);
  const RelPath displaced = TRY(temp_path_beside(path));
  // On a full disk the rename may fail where a plain unlink works.
  if (!tree.rename(path, displaced, 0)) return tree.unlink(path);
  Status untouched = check_untouched(tree, displaced, old);
  if (untouched) return tree.unlink(displaced);
  if (!move_to_free_name(tree, displaced, path)) TRY(keep_as_conflict(tree, displaced, path));
  return untouched;
}

Status move_to_free_name(PinnedTree& tree, const RelPath& from, const RelPath& to) {
  const Status moved = tree.rename(from, to, RENAME_NOREPLACE);
  if (moved.code() != EINVAL && moved.code() != ENOSYS) return moved;
  // This filesystem lacks the flag, which leaves a short race between the stat and the rename.
  if (tree.stat(to).code() != ENOENT) return changed_meanwhile();
  return tree.rename(from, to, 0);
}

}  // namespace hermitfs::sync
