#pragma once

#include <functional>

#include "sync/manifest.h"
#include "sync/side.h"
#include "tree/pinned_tree.h"

namespace hermitfs::sync {

// A path for which it returns false is left out, with all below it.
using PathFilter = std::function<bool(const RelPath&, const Attr&)>;

// Sends `sink` the deltas that turn `base` into `tree`, in RelPath's order and in little memory. A
// seed is the diff from an empty manifest, and a rescue is the diff from the seed's.
//
// Unlike a sync it copies everything as it is: any symlink, folders' times, and a database's files
// one by one. It compares content, never times, and its deltas have no digests. A deleted path is
// sent as absent, and stands for all below it. One that cannot be read is sent as unreadable, even
// after some of its pieces.
Status send_diff(PinnedTree& tree, const Manifest& base, Sink& sink,
                 const PathFilter& filter = nullptr);

// Why a path came as unreadable, for a person.
Error describe_unreadable(const Delta& delta);

}  // namespace hermitfs::sync
