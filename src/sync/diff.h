#pragma once

#include <functional>

#include "sync/manifest.h"
#include "sync/side.h"
#include "tree/pinned_tree.h"

namespace hermitfs::sync {

// What it returns false for is left out, with all below it.
using PathFilter = std::function<bool(const RelPath&, const Attr&)>;

// Transfers to `sink` how `tree` differs from `base`, once, in RelPath's order and in little
// memory. A seed is the difference from an empty manifest, and a rescue that from the seed's.
//
// Unlike a sync it copies everything as it is: any symlink, folders' times, and a database's files
// one by one. Content decides what is the same, never a time. Steps have no digests. A path that is
// gone comes as absent, and stands for all below it. One that cannot be read comes as unreadable,
// also after some of its pieces.
Status send_diff(PinnedTree& tree, const Manifest& base, Sink& sink,
                 const PathFilter& filter = nullptr);

// Why a path came as unreadable, for a person.
Error describe_unreadable(const Step& step);

}  // namespace hermitfs::sync
