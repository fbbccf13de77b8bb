#pragma once

// Giving one side of a mirror mount an entry of another. A file's id and its open handles pass to
// the copy.

#include <vector>

#include "overlay/sides.h"

namespace hermitfs::overlay {

struct Place {
  Side side = Side::kHost;
  RelPath path;
};

// `flags` are those of Tree::rename(). A file's other hard links keep its id and its handles.
Status copy_file(Sides& sides, const Place& from, const Place& to, unsigned flags);
// A symlink, a FIFO or a socket.
Status copy_special(Tree& target, const Attr& attr, const RelPath& to, unsigned flags);
// Whether two entries that are not regular files have the same type and target.
bool is_twin(const Attr& one, const Attr& other);

// An entry of the host's, other than a folder, that may be about to become the sandbox's. A side is
// ahead if it has a version that the other has not had.
struct Departure {
  RelPath path;
  sync::Both<bool> is_ahead{.host = true};
  Stamp compared{};  // the host's file, when that was judged
  // Keeps the record of its writes, though it may be closed before it is handed over.
  std::shared_ptr<OverlayFiles::Shared> handles{};
};

// Those that are open on the mount, sorted. Call it before a push.
std::vector<Departure> open_files_within(Sides& sides, const Router& router, const RelPath& folder);
// Within that push's work. It adds the entries in `folder` that the push could not deliver.
void compare_sides(Sides& sides, const RelPath& folder, std::vector<Departure>& files);
// Has the file's handles go on with the sandbox's file at `to`. That is replaced only if the host
// is ahead, and is kept as a conflict copy if both are.
Status hand_over(Sides& sides, const Router& router, const Departure& file, const RelPath& to);

}  // namespace hermitfs::overlay
