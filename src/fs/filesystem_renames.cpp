// Renames: the kernel's own, and following a folder that someone else has renamed.

#include <cstdio>

#include "fs/filesystem.h"

namespace hermitfs {

Status Filesystem::rename(const Name& from, const Name& to, unsigned flags) {
  const bool exchange = (flags & RENAME_EXCHANGE) != 0;
  // The kernel keeps other renames away from these two names, but not from the folders above.
  Pinned pinned = TRY(pin(0, {from, to}));
  const Attr moving = TRY(tree_.stat(pinned.path(0)));
  const auto replaced = tree_.stat(pinned.path(1));
  if (moving.is_folder() || (exchange && replaced && replaced->is_folder())) {
    pinned.pass.reset();
    pinned = TRY(pin(0, {from, to}, true));
  }
  const RelPath& source = pinned.path(0);
  const RelPath& target = pinned.path(1);
  if (!exchange && saves_.is_new(moving.id)) {
    if (!replaced) {
      inherit_from_backup(source, moving.id, target);
    } else if (flags == 0 && replaced->is_file()) {
      tree_.inherit(source, target, !saves_.has_own_xattrs(moving.id));
      saves_.has_inherited(moving.id);
    }
  }
  TRY(tree_.rename(source, target, flags));
  if (!exchange && moving.is_file()) saves_.renamed(source, target, moving.id);
  if (!exchange) nodes_.remove(to, replaced ? std::optional(*replaced) : std::nullopt);
  for (const NodeId folder : nodes_.exchange(from, to)) invalidator_.invalidate_subtree(folder);
  check_after_rename(target);
  if (exchange) check_after_rename(source);
  return {};
}

void Filesystem::inherit_from_backup(const RelPath& heir, const FileId& id, const RelPath& place) {
  const auto backup = saves_.take_backup(place);
  if (!backup) return;
  if (const auto attr = tree_.stat(backup->path); !attr || attr->id != backup->id) return;
  tree_.inherit(heir, backup->path, !saves_.has_own_xattrs(id));
  saves_.has_inherited(id);
}

// The kernel carries all it knows over to the new name, while watches may not follow, and a change
// that was reported during the rename found no node there.
void Filesystem::check_after_rename(const RelPath& path) {
  const auto node = observed_ ? nodes_.find(path) : std::nullopt;
  if (!node) return;
  const auto details = nodes_.details(*node);
  const auto attr = tree_.stat(path);
  if (!details || !attr || !attr->is_same(details->id, details->type))
    invalidator_.name_changed(path);
  else if (!attr->is_file())
    invalidator_.watch_lost(path);
}

// A process may be working in the folder. It is followed only within its parent: the kernel learns
// of the new name at a time of its own, and until then would follow ".." from the old depth.
Status Filesystem::follow_renames(NodeId folder) {
  if (folder == kRootNode) return {};
  const Name last = TRY(nodes_.last_name(folder));
  TRY(follow_renames(last.parent));
  const std::string name = TRY(find_name(folder, last));
  if (name == last.name && nodes_.path(folder)) return {};

  const Pinned pinned = TRY(pin(0, {last, {last.parent, name}}, true));
  const RelPath& from = pinned.path(0);
  const RelPath& to = pinned.path(1);
  if (nodes_.find(to) == folder) return {};  // another thread was first
  if (nodes_.find(from) == folder) invalidator_.name_changed(from);
  TRY(tree_.follow_rename(from, to));
  invalidator_.name_changed(to);
  nodes_.restore_name(folder, last, name);
  return {};
}

// Inode numbers are reused, so only a birth time shows that another name is of the same folder.
Result<std::string> Filesystem::find_name(NodeId folder, const Name& last) {
  const Pinned pinned = TRY(pin(folder, {last}));
  const FileId& id = pinned.node.id;
  if (const auto attr = tree_.stat(pinned.path());
      attr && attr->is_same(id, S_IFDIR) && nodes_.find(pinned.path()) == folder)
    return last.name;
  for (const Entry& entry : TRY(tree_.list(pinned.path().parent())))
    if (entry.attr.is_folder() && entry.attr.id == id && id.birth_ns != 0) return entry.name;
  return os_error("folder", ENOENT);
}

}  // namespace hermitfs
