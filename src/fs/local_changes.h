#pragma once

#include <functional>
#include <optional>

#include "fs/invalidator.h"

namespace hermitfs {

// Takes back what the kernel keeps of a Tree on this machine. A program can change such a Tree and
// look at the mount in its very next call. So the mount asks the Tree for its changes whenever a
// path passes the root, whose attributes the kernel never keeps, and whenever a folder is opened.
// Attributes are then dropped before that call goes on, and a node that has lost its name gives
// ESTALE. Nothing is kept that could not be taken back in time: no miss, and no attributes of an
// open file.
//
// Unlike a TreeObserver, it may be told of the mount's own changes too. Thread-safe.
class LocalChanges {
 public:
  // Whether the thing that the kernel knows by a name, of this id and type, has lost that name.
  using IsGone = std::function<bool(const FileId& id, uint32_t type)>;

  LocalChanges(NodeTable& nodes, Invalidator& invalidator)
      : nodes_(nodes), invalidator_(invalidator) {}

  // `report` makes the calls below for every change so far. Set it before the mount is served.
  void set_source(std::function<void()> report) { report_ = std::move(report); }
  // For the kernel's calls: before a folder is opened, and before the root's attributes are given.
  void refresh() const;
  void refresh_at_root();
  // The kernel must ask about an open file at every read.
  void opened(NodeId file);
  // The kernel is being given attributes, which it uses for all of the node's names.
  void described(NodeId node);

  // Those that the kernel knows, and so a program may be in.
  NodeTable::Folders folders_within(const RelPath& top) const { return nodes_.folders_within(top); }

  void attributes_changed(const RelPath& path);
  void file_changed(const FileId& id);
  // Its folder has gained or lost this name, or it leads to something else. `is_passable` is for a
  // folder or a symlink.
  void entry_changed(const RelPath& path, bool is_passable);
  // Has the kernel forget the name, and all below it, if it `is_gone`. Returns its node then. It
  // never waits.
  std::optional<NodeId> drop_name(const RelPath& path, const IsGone& is_gone);
  // Likewise for a name that the kernel may use without asking. True if it `is_gone`.
  bool check_name(const RelPath& path, const IsGone& is_gone);
  // Anything at and below `path` may differ. If it is `unwatched`, later changes go untold.
  void doubt(const RelPath& path, bool unwatched);
  // The listing of `folder` that is being made must not be kept.
  void discard_listing(const RelPath& folder);
  // The kernel has been given nothing to keep for so long that all of it has expired.
  void note_all_expired();

 private:
  void drop_attributes(NodeId node);
  void drop_listings(const std::vector<NodeId>& folders);

  NodeTable& nodes_;
  Invalidator& invalidator_;
  std::function<void()> report_;
};

}  // namespace hermitfs
