#pragma once

// Renames on a mirror mount, whose two names may belong to different sides. A file is then copied:
// its new name is on the disk before the old one goes, so a failure loses nothing.

#include "overlay/sides.h"

namespace hermitfs::overlay {

// As Tree::rename(). RENAME_EXCHANGE gives EXDEV where anything would change sides.
Status rename_entry(Sides& sides, const RelPath& from, const RelPath& to, unsigned flags);

// Moves a staged file on to the side that its name belongs to. No effect on any other path.
Status unstage(Sides& sides, const RelPath& path);

}  // namespace hermitfs::overlay
