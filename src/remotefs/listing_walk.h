#pragma once

#include <functional>
#include <optional>
#include <string>

#include "remotefs/inode_table.h"

namespace hermitfs {

// A depth-first walk over the listings that the host has, in either order of names. It predicts
// what a program that walks the tree will ask for next.
struct ListingWalk {
  enum class Direction { kForward, kBackward };
  enum class Next { kPass, kEnter, kStop };
  using Visit = std::function<Next(const RelPath& folder, const std::string& name, const Attr&)>;

  // The walk starts in `folder`, beyond the name `after` if there is one.
  RelPath folder;
  std::string after;
  Direction direction = Direction::kForward;

  // Starts next to `path`, and leaves out what lies below it.
  static ListingWalk beside(const RelPath& path, Direction direction) {
    return {path.parent(), std::string(path.name()), direction};
  }

  // Goes up and on to the end of the tree. Returns false if `visit` stopped it before that.
  bool run(const InodeTable& inodes, const Visit& visit);
  // Visits only folders, each with its listing or null. It looks at up to `limit` entries.
  void run_on_folders(const InodeTable& inodes, size_t limit,
                      const std::function<Next(const RelPath&, const InodeTable::Folder*)>& visit);

 private:
  // With a `limit`, it passes over files, and stops once it has looked at so many entries.
  bool walk(const InodeTable& inodes, std::optional<size_t> limit, const Visit& visit);
};

inline ListingWalk::Direction opposite(ListingWalk::Direction direction) {
  using enum ListingWalk::Direction;
  return direction == kForward ? kBackward : kForward;
}

}  // namespace hermitfs
