#include "overlay/copies.h"

#include <fcntl.h>

#include <cstdio>

#include "base/digest.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "sync/conflict_name.h"
#include "sync/engine.h"
#include "sync/sqlite_file.h"
#include "sync/temp_file.h"

namespace hermitfs::overlay {
namespace {

constexpr size_t kCopyPiece = 128 << 10;

// Leaves holes where the original has only zeros. No set-id bit crosses.
Status copy_content(File& original, const Attr& attr, File& copy) {
  for (uint64_t offset = 0; offset < attr.size; offset += kCopyPiece) {
    TRY(InterruptScope::check());
    const std::string piece = TRY(original.read(offset, kCopyPiece));
    if (piece.empty()) break;
    if (!is_all_zeros(piece)) TRY(copy.write(offset, piece));
  }
  // As with mv(1), a filesystem that takes no extended attributes does not fail the move.
  for (Xattr& xattr : original.xattrs().value_or({}))
    if (xattr.problem == 0)
      std::ignore = copy.change({.xattr = XattrChange{xattr.name, std::move(xattr.value)}});
  TRY(copy.change({.size = attr.size}));
  TRY(copy.change(
      {.mode = attr.mode & ACCESSPERMS, .atime_ns = attr.atime_ns, .mtime_ns = attr.mtime_ns}));
  return copy.sync();
}

Result<std::unique_ptr<File>> make_copy(Sides& sides, File& original, const Place& from,
                                        const Place& to, unsigned flags) {
  Tree& target = sides.tree(to.side);
  const Attr attr = TRY(original.stat());
  TempEntry temp(target, TRY(temp_path_beside(to.path)));
  std::unique_ptr<File> copy = TRY(
      target.open(temp.path(), {.flags = O_RDWR | O_CREAT | O_EXCL, .mode = S_IRUSR | S_IWUSR}));
  if (const auto old = target.stat(to.path); old && old->is_file())
    target.inherit(temp.path(), to.path, false);
  TRY(copy_content(original, attr, *copy));
  if (const Attr now = TRY(original.stat()); now.size != attr.size || now.mtime_ns != attr.mtime_ns)
    return Error{EBUSY, printable(from.path.str()) + " was written to while it was moved"};
  TRY(temp.rename_to(to.path, flags));
  return copy;
}

// While it lives, every call on a handle of the file waits.
struct HeldFile {
  std::unique_ptr<File> file;
  StoredId id;
  std::shared_ptr<OverlayFiles::Shared> handles;
  std::unique_lock<std::shared_mutex> gate;
};

Result<HeldFile> hold(Sides& sides, const Place& place) {
  HeldFile held;
  held.file = TRY(sides.tree(place.side).open(place.path, {.flags = O_RDONLY}));
  held.id = {place.side, TRY(held.file->stat()).id};
  held.handles = sides.files().share(sides.identities().shown(held.id));
  held.gate = std::unique_lock(held.handles->gate);
  return held;
}

Status pass_on(Sides& sides, HeldFile& held, Side side, std::unique_ptr<File> heir) {
  const FileId id = TRY(heir->stat()).id;
  held.handles->follow(side, std::move(heir));
  sides.identities().moved(held.id, {side, id});
  return {};
}

Status set_aside(Tree& tree, const RelPath& path) {
  return tree.rename(path, TRY(sync::unique_conflict_path(path)), RENAME_NOREPLACE);
}

Status hand_over_special(Tree& sandbox, const Attr& attr, const RelPath& to) {
  if (const Result<Attr> theirs = sandbox.stat(to)) {
    if (is_twin(*theirs, attr)) return {};
    TRY(set_aside(sandbox, to));
  }
  return copy_special(sandbox, attr, to, RENAME_NOREPLACE);
}

}  // namespace

Status copy_file(Sides& sides, const Place& from, const Place& to, unsigned flags) {
  HeldFile original = TRY(hold(sides, from));
  const bool is_last_name = TRY(original.file->stat()).links == 1;
  std::unique_ptr<File> copy = TRY(make_copy(sides, *original.file, from, to, flags));
  if (is_last_name) TRY(pass_on(sides, original, to.side, std::move(copy)));
  return from.side == Side::kStaging ? Status() : sides.tree(to.side).sync_folder(to.path.parent());
}

Status copy_special(Tree& target, const Attr& attr, const RelPath& to, unsigned flags) {
  TempEntry temp(target, TRY(temp_path_beside(to)));
  TRY(attr.is_symlink() ? target.symlink(temp.path(), attr.target)
                        : target.make(temp.path(), attr.mode));
  return temp.rename_to(to, flags);
}

bool is_twin(const Attr& one, const Attr& other) {
  return (one.mode & S_IFMT) == (other.mode & S_IFMT) && one.target == other.target;
}

std::vector<Departure> open_files_within(Sides& sides, const Router& router,
                                         const RelPath& folder) {
  std::vector<Departure> files;
  for (const RelPath& path : sides.files().open_within(folder)) {
    const Result<Attr> attr = router.stat(path);
    if (!attr || !attr->is_file()) continue;
    auto handles = sides.files().share(sides.identities().shown({Side::kHost, attr->id}));
    handles->is_written = false;
    files.push_back({.path = path, .handles = std::move(handles)});
  }
  return files;
}

void compare_sides(Sides& sides, const RelPath& folder, std::vector<Departure>& files) {
  PinnedTree& host = *sides.workspace();
  // Mostly a command has such a file open, and may yet write to it.
  std::set<RelPath> refused = sides.engine().refused_within(folder);
  for (Departure& file : files) {
    const sync::PathState& state = sides.engine().state_of(file.path);
    // A push leaves a large file unread while it is open for writing.
    const Attr attr = host.stat(file.path).value_or({});
    file.compared = attr.stamp();
    const bool is_unread =
        attr.size != state.now.host.size || attr.mtime_ns != state.now.host.mtime_ns;
    // Sync carries a database as one file, but its connections need the very files that they had.
    const bool is_side_file = sync::is_side_file(host, file.path);
    file.is_ahead.host = state.content_changed(sync::Role::kHost) || is_unread || is_side_file ||
                         sync::has_live_side_file(host, file.path);
    file.is_ahead.sandbox =
        refused.erase(file.path) > 0 || state.content_changed(sync::Role::kSandbox) || is_side_file;
  }
  for (const RelPath& path : refused) files.push_back({path, {.host = true, .sandbox = true}});
  for (RelPath& path : sides.engine().specials_within(folder)) files.push_back({std::move(path)});
}

Status hand_over(Sides& sides, const Router& router, const Departure& file, const RelPath& to) {
  const Place from{Side::kHost, file.path};
  RemoteTree& sandbox = sides.remote();
  const Attr attr = TRY(sides.workspace()->stat(file.path));
  return sides.put(router, Side::kSandbox, to, attr.mode, [&]() -> Status {
    if (!attr.is_file()) return hand_over_special(sandbox, attr, to);
    HeldFile original = TRY(hold(sides, from));
    const bool is_there = sandbox.stat(to).code() != ENOENT;
    const bool is_unchanged =
        !original.handles->is_written && TRY(original.file->stat()).stamp() == file.compared;
    // The open fails for a file that has been made read-only, which is then copied all the same.
    if (is_there && !file.is_ahead.host && is_unchanged)
      if (auto theirs =
              sandbox.open(to, {.flags = original.handles->has_writer ? O_RDWR : O_RDONLY}))
        return pass_on(sides, original, Side::kSandbox, std::move(*theirs));
    if (is_there && file.is_ahead.sandbox) TRY(set_aside(sandbox, to));
    TRY(pass_on(sides, original, Side::kSandbox,
                TRY(make_copy(sides, *original.file, from, {Side::kSandbox, to}, 0))));
    return sandbox.sync_folder(to.parent());
  });
}

}  // namespace hermitfs::overlay
