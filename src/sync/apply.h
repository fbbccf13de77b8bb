#pragma once

#include <map>
#include <memory>
#include <optional>

#include "sync/draft.h"
#include "sync/index.h"
#include "sync/side.h"

namespace hermitfs::sync {

// Has a say in each change to a tree. An error stops that change.
class ApplyHooks {
 public:
  virtual ~ApplyHooks() = default;

  // Before anything is written, with its first step.
  virtual Status admit(const Step& step) = 0;
  // Just before `before` gives way to `after`, or with `appends` grows into it.
  virtual Status keep(const RelPath& path, const Node& before, const Node& after, bool appends) = 0;
  // The change that was kept last did not happen.
  virtual void cancel() = 0;
};

// The guarded apply. Each target is looked at again just before it is changed, and left alone while
// a program writes to it. New content is put together under another name and checked. It is then
// renamed into place, so that no reader sees half of it, or appended if that is all that changed,
// so that a reader can follow it.
class Applier {
 public:
  // `keeper` may be null.
  Applier(Index& index, ApplyHooks* hooks) : index_(index), tree_(index.tree()), hooks_(hooks) {}

  // See Side::admit().
  Status admit(const Step& first);
  // Has an outcome after a last step. A new file gets the owner and the extended attributes of the
  // one that it replaces, or of the open file `model`, if that is given with its first step.
  std::optional<Outcome> apply(const Step& step, int model = -1);
  // Drops the changes whose last steps will not come.
  void abandon() { incoming_.clear(); }

 private:
  using Record = Index::Record;

  // A change whose steps are coming.
  struct Incoming {
    Status so_far = changed_meanwhile();
    std::unique_ptr<Draft> draft;
    std::optional<Content> reused;  // the file that its pieces are copied from
    bool displaced = false;         // what was at its path is gone
    bool split_hard_link = false;
  };

  Status begin(const Step& step, int model, Incoming& incoming);
  Status add_piece(const Step& step, Incoming& incoming);
  Status copy_in(const Extent& extent, Incoming& incoming);
  Result<Node> finish(const Step& step, Incoming& incoming);
  Result<Node> move_aside(const Step& step);
  Status release(const RelPath& path, Record& old);
  UniqueFd open_to_append(const RelPath& path, const Draft& draft, const Node& old,
                          const Node& wanted);
  Result<Node> append(const RelPath& path, int file, const Node& old, const Node& wanted,
                      Incoming& incoming);
  Result<Node> install_file(const RelPath& path, const Node& sealed, const Record& old,
                            Incoming& incoming);
  Result<Node> change(const Step& step, const Record& old, Incoming& incoming);
  Result<Node> retouch(const Step& step);

  Index& index_;
  PinnedTree& tree_;
  ApplyHooks* const hooks_;
  std::map<RelPath, Incoming> incoming_;
};

}  // namespace hermitfs::sync
