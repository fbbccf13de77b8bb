#pragma once

// Replaces or removes a file that another program may be using at this very moment. The old file is
// first moved to a temporary name, where nobody can open it any more, and only then checked. If it
// was saved or opened for writing since it was scanned, it is put back.

#include "sync/index.h"
#include "sync/temp_file.h"

namespace hermitfs::sync {

// kInUse if a program has the file at `path` open for writing.
Status check_not_in_use(PinnedTree& tree, const RelPath& path);
// kRaced unless `path` leads to the `known` file, with that size and time.
Status check_unchanged(PinnedTree& tree, const RelPath& path, const Index::Record& known);
// Both of these.
Status check_untouched(PinnedTree& tree, const RelPath& path, const Index::Record& known);

// `old` is what the last scan found at `path`. These fail with kRaced or kInUse if it must stay.
// `displaced` is set once it has left `path`, which can be so even after an error.
Status swap_in(PinnedTree& tree, TempFile& temp, const RelPath& path, const Index::Record& old,
               bool& displaced);
Status swap_out(PinnedTree& tree, const RelPath& path, const Index::Record& old);

// A rename that replaces nothing.
Status move_to_free_name(PinnedTree& tree, const RelPath& from, const RelPath& to);

}  // namespace hermitfs::sync
