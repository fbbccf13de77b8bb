#pragma once

// Replacing and removing a file that another program may be using at this very moment. The old file
// is first moved to a draft's name, where nobody can open it any more, and only then checked. If it
// was saved or opened for writing since the last look, it is put back.

#include "sync/draft.h"
#include "sync/index.h"

namespace hermitfs::sync {

// kInUse if a program has the file at `path` open for writing.
Status check_not_in_use(PinnedTree& tree, const RelPath& path);

// `old` is what the last look found at `path`. These fail with kRaced or kInUse if that stays.
// `displaced` is set once it is gone from there, which after another error it may be.
Status swap_in(PinnedTree& tree, Draft& draft, const RelPath& path, const Index::Record& old,
               bool& displaced);
Status swap_out(PinnedTree& tree, const RelPath& path, const Index::Record& old);

// A rename that replaces nothing.
Status move_to_free_name(PinnedTree& tree, const RelPath& from, const RelPath& to);

}  // namespace hermitfs::sync
