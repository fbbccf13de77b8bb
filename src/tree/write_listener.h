#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "tree/tree.h"

namespace hermitfs {

// One call that may have changed a Tree. Only the members that its kind names are set.
struct WriteCall {
  enum class Kind {
    kOpen,    // `options`
    kData,    // `data`, at `offset` or at the end
    kChange,  // `change`
    kRemove,  // of a file or a symlink
    kRename,  // `other` is the new name
    kOther,   // it may change `other` too
  };

  Kind kind = Kind::kOther;
  const RelPath& path;
  File* file = nullptr;  // if the call was on one, or has opened it; `path` is then as at its open
  const OpenOptions* options = nullptr;
  std::optional<uint64_t> offset;
  std::string_view data;
  const AttrChange* change = nullptr;
  const RelPath* other = nullptr;
  bool has_failed = false;
};

// Hears of the changes that are made through a Tree, on the caller's thread.
class WriteListener {
 public:
  enum class Loss {
    kPart,      // the file is opened for writing
    kReplaced,  // other content is about to take its place
    kAll,       // it is removed, or an empty file takes its place
  };

  virtual ~WriteListener() = default;

  // Before a call that may cost the file at `path` its content. An error fails the call.
  virtual Status before_loss(const RelPath& /*path*/, Loss /*loss*/) { return {}; }
  // Both before and after each change. With `below`, all that `path` holds is changed too.
  virtual void on_write(const RelPath& path, bool below) = 0;
  // For a listener that needs to know what is written. These two come in pairs.
  virtual void before_call(const RelPath& /*path*/) {}
  virtual void after_call(const WriteCall& /*call*/) {}
  virtual void on_close(const File& /*file*/) {}
  // Whether before_loss() needs to tell kAll from kReplaced, which costs a stat for each rename.
  virtual bool counts_losses() const { return false; }
};

// `tree`, with `listener` told of each change. Both must outlive the result.
std::unique_ptr<Tree> with_listener(Tree& tree, WriteListener& listener);

}  // namespace hermitfs
