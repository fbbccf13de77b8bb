#pragma once

#include <map>
#include <memory>
#include <optional>

#include "sync/index.h"
#include "sync/side.h"
#include "sync/temp_file.h"

namespace hermitfs::sync {

// Is consulted about each change to a tree. An error stops that change.
class ApplyHooks {
 public:
  virtual ~ApplyHooks() = default;

  // Called with a change's first delta, before anything is written.
  virtual Status precheck(const Delta& delta) = 0;
  // Called just before `before` is replaced by `after`, or with `appends` grows into it.
  virtual Status before_change(const RelPath& path, const Node& before, const Node& after,
                               bool appends) = 0;
  // The change that was last passed to before_change() is over, whether or not it happened.
  virtual void after_change() {}
  // The change that was last passed to before_change() did not happen.
  virtual void cancel() = 0;
};

// Applies deltas to a tree that programs may be using. Each target is scanned again just before it
// is changed, and is skipped while a program writes to it. New content is staged in a TempFile and
// checked against its digest. It is then renamed into place, so that no reader sees half of it, or
// appended if the file only grew, so that a reader can follow it.
class Applier {
 public:
  // `hooks` may be null.
  Applier(Index& index, ApplyHooks* hooks) : index_(index), tree_(index.tree()), hooks_(hooks) {}

  // See Sink::precheck().
  Status precheck(const Delta& first);
  // Returns an outcome for a last delta. A new file gets the owner and extended attributes of the
  // file that it replaces, or of the open file `model` if that is given with the first delta.
  std::optional<Outcome> apply(const Delta& delta, int model = -1);
  // Discards all unfinished changes.
  void abandon() { incoming_.clear(); }

 private:
  using Record = Index::Record;

  // An unfinished change.
  struct Incoming {
    Status so_far = changed_meanwhile();
    std::unique_ptr<TempFile> temp;
    std::optional<Content> reused;  // the file that its pieces are copied from
    bool displaced = false;         // the old entry has left the path
    bool split_hard_link = false;
  };

  Status begin(const Delta& delta, int model, Incoming& incoming);
  Status add_piece(const Delta& delta, Incoming& incoming);
  Status copy_in(const Extent& extent, Incoming& incoming);
  Result<Node> finish(const Delta& delta, Incoming& incoming);
  Result<Node> move_aside(const Delta& delta);
  Status prepare_to_displace(const RelPath& path, Record& old);
  UniqueFd open_to_append(const RelPath& path, const TempFile& temp, const Node& old,
                          const Node& wanted);
  Result<Node> append(const RelPath& path, UniqueFd file, const Record& old, const Node& wanted,
                      Incoming& incoming);
  Result<Node> install_file(const RelPath& path, const Node& sealed, const Record& old,
                            Incoming& incoming);
  Result<Node> change(const Delta& delta, const Record& old, Incoming& incoming);
  Result<Node> set_metadata(const Delta& delta);

  Index& index_;
  PinnedTree& tree_;
  ApplyHooks* const hooks_;
  std::map<RelPath, Incoming> incoming_;
};

}  // namespace hermitfs::sync
