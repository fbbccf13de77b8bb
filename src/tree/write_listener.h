#pragma once

#include <memory>

#include "tree/tree.h"

namespace hermitfs {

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
  // Whether before_loss() needs to tell kAll from kReplaced, which costs a stat for each rename.
  virtual bool counts_losses() const { return false; }
};

// `tree`, with `listener` told of each change. Both must outlive the result.
std::unique_ptr<Tree> with_listener(Tree& tree, WriteListener& listener);

}  // namespace hermitfs
