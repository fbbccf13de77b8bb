#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "sync/draft.h"
#include "sync/index.h"
#include "sync/side.h"

namespace hermitfs::sync {

// Has a say in each change to a tree. An error stops that change.
class Keeper {
 public:
  virtual ~Keeper() = default;

  // Before anything is written, with its first step.
  virtual Status admit(const Step& step) = 0;
  // Just before `before` gives way to `after`.
  virtual Status keep(const RelPath& path, const Node& before, const Node& after) = 0;
  // The change that was kept last did not happen.
  virtual void cancel() = 0;
};

// The guarded apply. Each target is looked at again just before it is changed. New content is put
// together under another name and renamed into place, so that no reader sees half of it, and the
// old file's other names keep what they had.
class Applier {
 public:
  // `keeper` may be null.
  Applier(Index& index, Keeper* keeper) : index_(index), tree_(index.tree()), keeper_(keeper) {}

  // After a last step, what is at its path now.
  std::optional<Result<Node>> apply(const Step& step);
  // Drops a change whose last step will not come.
  void abandon() { draft_.reset(); }

 private:
  using Record = Index::Record;

  Status add_piece(const Step& step);
  Status copy_in(const Extent& extent);
  Result<Node> finish(const Step& step);
  Result<Node> change(const Step& step, const Record& old);
  Result<Node> retouch(const Step& step);
  Result<Node> install_file(const RelPath& path, const Node& sealed, const Record& old);
  Result<Node> install_symlink(const Step& step, const Record& old);
  Status put_draft_at(const RelPath& path, const Record& old);
  Status remove(const RelPath& path, const Record& old);
  Status keep_as_conflict(const RelPath& displaced, const RelPath& path);
  Status move_to_free_name(const RelPath& from, const RelPath& to);
  bool is_untouched(const RelPath& displaced, const Record& old);

  Index& index_;
  PinnedTree& tree_;
  Keeper* const keeper_;
  std::unique_ptr<Draft> draft_;
  // Of the change whose steps are coming.
  Status so_far_;
  bool displaced_ = false;  // what was at its path is gone
};

}  // namespace hermitfs::sync
