#include "fs/filesystem.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "policy/symlink_rule.h"

namespace hermitfs {
namespace {

// Watched things are asked about this often, which lets the Tree check that no event went missing.
constexpr double kWatchedSeconds = 60;
// A name may be vacant just when the sandbox opens it, and taken again when we look.
constexpr int kHoldingTries = 8;

uint64_t inode_number(const FileId& id) {
  if (id.device == 0 && id.inode != 0) return id.inode;
  // Below 2^53, so that JavaScript's numbers hold it exactly.
  constexpr uint64_t kForeign = uint64_t{1} << 52;
  return kForeign | (std::hash<FileId>()({id.device, id.inode}) % kForeign);
}

bool is_absence(int code) { return code == ENOENT || code == ENOTDIR; }

// What fstat(2) shows of something that was removed.
Attr as_removed(const NodeTable::Facts& facts) {
  return {.id = facts.id,
          .mode = facts.type | facts.permissions,
          .size = facts.stamp.size,
          .atime_ns = facts.stamp.mtime_ns,
          .mtime_ns = facts.stamp.mtime_ns,
          .ctime_ns = facts.stamp.ctime_ns};
}

// For a call on an open folder, which the kernel would not try again.
template <class T>
Result<T> in_open_folder(Result<T> result) {
  if (result.code() == kNameless || result.code() == ENOTDIR) return os_error("folder", ENOENT);
  return result;
}

}  // namespace

void Filesystem::catch_up() {
  retries_.forget_lookups();
  invalidator_.catch_up();
}

// The kernel may have come to a nameless folder by a name that now leads to another, so it is sent
// on a second walk. If that ends there too, the call began in a folder that is gone.
int Filesystem::errno_for(int code, pid_t caller) {
  if (code == ENOSYS) return EIO;  // the kernel would never make that call again
  if (code != kNameless) return code;
  if (retries_.is_retrying(caller)) return ENOENT;
  retries_.begin(caller, 0);
  return ESTALE;
}

Result<RelPath> Filesystem::path_of(const Name& name) const {
  return TRY(nodes_.path(name.parent)).child(name.name);
}

Result<Filesystem::Found> Filesystem::locate(NodeId node, const NodeTable::Facts& facts) {
  for (const RelPath& path : facts.paths) {
    auto attr = tree_.stat(path);
    if (attr && (node == kRootNode || attr->is_same(facts.id, facts.type)))
      return Found{path, std::move(*attr)};
    if (!attr && !is_absence(attr.code())) return attr.error();
  }
  return os_error("inode", ESTALE);
}

Result<Filesystem::Found> Filesystem::locate_for(pid_t caller, NodeId node,
                                                 const NodeTable::Facts& facts) {
  auto found = locate(node, facts);
  if (found.code() != ESTALE) return found;
  if (const auto path = retries_.path_to(caller, node)) {
    Attr attr = TRY(tree_.stat(*path));
    attr.watched = false;
    if ((attr.mode & S_IFMT) == facts.type) return Found{*path, std::move(attr)};
  }
  if (retries_.is_settled(caller, node)) return os_error("inode", ENOENT);
  retries_.begin(caller, node);
  return found;
}

Filesystem::NodeInfo Filesystem::describe(NodeId node, const RelPath& path, const Attr& attr,
                                          uint64_t changes) {
  static const uid_t kUser = ::getuid();
  static const gid_t kGroup = ::getgid();
  NodeInfo info{node};
  struct stat& status = info.status;
  status.st_ino = inode_number(attr.id);
  status.st_mode = attr.mode;
  status.st_nlink = attr.links;
  status.st_uid = kUser;
  status.st_gid = kGroup;
  status.st_size = static_cast<off_t>(attr.size);
  status.st_blksize = attr.is_file() ? 128 << 10 : 4096;
  status.st_blocks = static_cast<blkcnt_t>(attr.blocks);
  status.st_atim = to_timespec(attr.atime_ns);
  status.st_mtim = to_timespec(attr.mtime_ns);
  status.st_ctim = to_timespec(attr.ctime_ns);
  if (attr.is_symlink())
    if (const auto target = contained_target(path, attr.target, root_path_))
      status.st_size = static_cast<off_t>(target->size());

  // Marked before the count is read again, so that a change after that finds the mark.
  nodes_.set_shown(node, attr);
  if (attr.watched && invalidator_.changes() == changes) info.attribute_seconds = kWatchedSeconds;
  // The kernel asks for a folder's attributes whenever it passes through, which checks the name.
  // At the end of a path it answers EISDIR without asking, so someone must report the name's loss.
  info.name_seconds = attr.is_folder() && observed_ ? kWatchedSeconds : info.attribute_seconds;
  return info;
}

Result<Filesystem::NodeInfo> Filesystem::introduce(const Name& name, const RelPath& path) {
  const uint64_t changes = invalidator_.changes();
  const auto attr = tree_.stat(path);
  if (!attr && is_absence(attr.code())) nodes_.remove(name);
  if (!attr) return attr.error();
  return describe(nodes_.enter(name, *attr), path, *attr, changes);
}

Result<Filesystem::NodeInfo> Filesystem::introduce_held(const Name& name, const RelPath& path,
                                                        pid_t caller) {
  auto file = TRY(tree_.open(path, {.flags = O_RDONLY, .held = true}));
  Attr attr = TRY(file->stat());
  attr.watched = false;  // it may have lost this name already
  const NodeId node = nodes_.enter(name, attr);
  retries_.hold(caller, {node, attr, std::move(file)});
  return describe(node, path, attr, 0);
}

Result<Filesystem::NodeInfo> Filesystem::look_up(const Name& name, pid_t caller) {
  const auto pass = TRY(rename_lock_.enter());
  const RelPath path = TRY(path_of(name));
  NodeInfo info = TRY(look_up_and_hold(name, path, caller));
  // What a second walk finds is trusted for that call alone.
  if (retries_.looked_up(caller, info.node, path) && !S_ISDIR(info.status.st_mode))
    info.name_seconds = info.attribute_seconds = 0;
  return info;
}

Result<Filesystem::NodeInfo> Filesystem::look_up_and_hold(const Name& name, const RelPath& path,
                                                          pid_t caller) {
  for (int tries = 1;; ++tries) {
    const NodeInfo info = TRY(introduce(name, path));
    if (!S_ISREG(info.status.st_mode) || !retries_.continues(caller)) return info;
    auto held = introduce_held(name, path, caller);
    if (!held && (!is_gone(held.code()) || tries == kHoldingTries)) return info;
    nodes_.forget(info.node, 1);
    if (held) return held;
  }
}

Result<Filesystem::NodeInfo> Filesystem::make(const Name& name, uint32_t mode) {
  const auto pass = TRY(rename_lock_.enter());
  const RelPath path = TRY(path_of(name));
  if (S_ISREG(mode))
    TRY(TRY(tree_.open(path, {O_WRONLY | O_CREAT | O_EXCL, mode}))->flush());
  else
    TRY(tree_.make(path, mode));
  return introduce(name, path);
}

Result<Filesystem::NodeInfo> Filesystem::symlink(const Name& name, const std::string& target) {
  const auto pass = TRY(rename_lock_.enter());
  const RelPath path = TRY(path_of(name));
  TRY(tree_.symlink(path, target));
  return introduce(name, path);
}

Result<Filesystem::NodeInfo> Filesystem::link(NodeId node, const Name& name, pid_t caller) {
  const auto pass = TRY(rename_lock_.enter());
  const RelPath path = TRY(path_of(name));
  const Found existing = TRY(locate_for(caller, node, TRY(nodes_.facts(node))));
  TRY(tree_.link(existing.path, path));
  invalidator_.drop_attributes_now(node);  // the new name may get another node
  return introduce(name, path);
}

Status Filesystem::remove(const Name& name, bool folder) {
  const auto pass = TRY(rename_lock_.enter());
  const RelPath path = TRY(path_of(name));
  const Attr before = TRY(tree_.stat(path));
  TRY(folder ? tree_.rmdir(path) : tree_.unlink(path));
  nodes_.remove(name, before);
  return {};
}

Status Filesystem::rename(const Name& from, const Name& to, unsigned flags) {
  const bool exchange = (flags & RENAME_EXCHANGE) != 0;
  // The kernel keeps other renames away from these two names, but not from the folders above.
  auto pass = TRY(rename_lock_.enter());
  const Attr moving = TRY(tree_.stat(TRY(path_of(from))));
  const auto replaced = tree_.stat(TRY(path_of(to)));
  if (moving.is_folder() || (exchange && replaced && replaced->is_folder())) {
    pass.reset();
    pass = TRY(rename_lock_.enter_alone());
  }
  const RelPath source = TRY(path_of(from));
  const RelPath target = TRY(path_of(to));
  if (!exchange && saves_.is_new(moving.id)) {
    if (!replaced) {
      inherit_from_backup(source, moving.id, target);
    } else if (flags == 0 && replaced->is_file()) {
      tree_.inherit(source, target);
      saves_.has_inherited(moving.id);
    }
  }
  TRY(tree_.rename(source, target, flags));
  if (!exchange && moving.is_file()) saves_.renamed(source, target, moving.id);
  if (!exchange) nodes_.remove(to, replaced ? std::optional(*replaced) : std::nullopt);
  nodes_.exchange(from, to);
  check_after_rename(target);
  if (exchange) check_after_rename(source);
  return {};
}

void Filesystem::inherit_from_backup(const RelPath& heir, const FileId& id, const RelPath& place) {
  const auto backup = saves_.take_backup(place);
  if (!backup) return;
  if (const auto attr = tree_.stat(backup->path); !attr || attr->id != backup->id) return;
  tree_.inherit(heir, backup->path);
  saves_.has_inherited(id);
}

// The kernel carries all it knows over to the new name, while watches do not follow, and a change
// that was reported during the rename found no node there.
void Filesystem::check_after_rename(const RelPath& path) {
  const auto node = observed_ ? nodes_.find(path) : std::nullopt;
  if (!node) return;
  const auto facts = nodes_.facts(*node);
  const auto attr = tree_.stat(path);
  if (!facts || !attr || !attr->is_same(facts->id, facts->type))
    invalidator_.name_changed(path);
  else if (!attr->is_file())
    invalidator_.watch_lost(path);
}

Result<Filesystem::NodeInfo> Filesystem::stat(NodeId node, FileHandle* handle, pid_t caller) {
  const uint64_t changes = invalidator_.changes();
  if (node == kRootNode) return describe(node, {}, TRY(tree_.stat({})), changes);  // never waits
  if (handle != nullptr) return describe(node, {}, TRY(handle->file->stat()), changes);

  const auto pass = TRY(rename_lock_.enter());
  const NodeTable::Facts facts = TRY(nodes_.facts(node));
  const auto held = retries_.attributes(caller, node);
  const auto found = locate(node, facts);
  if (found) return describe(node, found->path, found->attr, changes);
  if (found.code() == ESTALE && !facts.handles.empty()) {
    // fstat() and stat() look alike here. Only the first may be answered from an open file, so the
    // name must be gone from the kernel's cache too.
    for (const RelPath& path : facts.paths) invalidator_.name_changed(path);
    Attr attr = TRY(facts.handles.back()->file->stat());
    attr.watched = false;
    return describe(node, {}, attr, changes);
  }
  if (facts.last_seen) return describe(node, {}, *facts.last_seen, changes);
  if (found.code() != ESTALE) return found.error();
  if (held) return describe(node, {}, *held, changes);
  // fstat() is not tried again, and nor is a second walk. At the root ESTALE is the true answer.
  const bool final = facts.is_open_folder || retries_.is_settled(caller, node) ||
                     (facts.paths.empty() && retries_.is_retrying(caller));
  if (!final) {
    retries_.begin(caller, node);
    return found.error();
  }
  for (const RelPath& path : facts.paths) {
    if (const auto there = tree_.stat(path); there.code() == ESTALE) return there.error();
    if (facts.is_open_folder) invalidator_.name_changed(path);
  }
  return describe(node, {}, as_removed(facts), changes);
}

Result<Filesystem::NodeInfo> Filesystem::change(NodeId node, FileHandle* handle,
                                                const AttrChange& change, pid_t caller) {
  const uint64_t changes = invalidator_.changes();
  const auto pass = TRY(rename_lock_.enter());
  const NodeTable::Facts facts = TRY(nodes_.facts(node));
  // The kernel names the handle only for ftruncate(), and not for fchmod() or futimens().
  if (handle != nullptr) handle->awaits_close = true;
  for (const auto& open : facts.handles)
    if (handle == nullptr && open->awaits_close && !change.size) handle = open.get();
  if (handle != nullptr) return describe(node, {}, TRY(handle->file->change(change)), changes);

  const auto found = facts.handles.empty() ? locate_for(caller, node, facts) : locate(node, facts);
  if (found) {
    TRY(tree_.change(found->path, change));
    // The change is made, even if the name leads to something else by now.
    const auto changed = locate(node, facts);
    if (!changed && changed.code() != ESTALE) return changed.error();
    return describe(node, found->path, changed ? changed->attr : as_removed(facts), changes);
  }
  if (found.code() != ESTALE || facts.handles.empty()) return found.error();
  File& file = *facts.handles.back()->file;
  const Attr attr = TRY(file.change(change));
  TRY(file.flush());
  return describe(node, {}, attr, changes);
}

Result<std::string> Filesystem::read_link(NodeId node, pid_t caller) {
  const auto pass = TRY(rename_lock_.enter());
  const Found link = TRY(locate_for(caller, node, TRY(nodes_.facts(node))));
  if (auto target = contained_target(link.path, link.attr.target, root_path_)) return *target;
  return Error{EACCES, "the link could lead out of the workspace"};
}

Result<std::vector<Filesystem::Item>> Filesystem::list(NodeId folder) {
  const auto pass = TRY(rename_lock_.enter());
  const RelPath path = TRY(in_open_folder(nodes_.path(folder)));
  std::vector<Entry> entries = TRY(in_open_folder(tree_.list(path)));
  std::vector<Item> items;
  items.reserve(entries.size() + 2);
  items.push_back({".", inode_number(TRY(in_open_folder(tree_.stat(path))).id), S_IFDIR});
  items.push_back({"..", inode_number(TRY(in_open_folder(tree_.stat(path.parent()))).id), S_IFDIR});
  for (Entry& entry : entries)
    items.push_back({std::move(entry.name), inode_number(entry.attr.id), entry.attr.mode & S_IFMT});
  return items;
}

Status Filesystem::sync_folder(NodeId folder) {
  const auto pass = TRY(rename_lock_.enter());
  const RelPath path = TRY(in_open_folder(nodes_.path(folder)));
  return in_open_folder(tree_.sync_folder(path));
}

Result<Filesystem::Opened> Filesystem::create(const Name& name, int flags, uint32_t mode) {
  const uint64_t changes = invalidator_.changes();
  const auto pass = TRY(rename_lock_.enter());
  const RelPath path = TRY(path_of(name));
  auto file = tree_.open(path, {(flags & (O_ACCMODE | O_EXCL | O_TRUNC)) | O_CREAT, mode});
  if (file.code() == ELOOP) return os_error("open", ESTALE);  // a symlink now: look again
  if (!file) return file.error();
  const Attr attr = TRY((*file)->stat());
  saves_.created(attr.id);
  inherit_from_backup(path, attr.id, path);
  const NodeId node = nodes_.enter(name, attr);
  Opened opened = finish_open(node, std::move(*file), flags | O_CREAT, attr);
  opened.info = describe(node, path, attr, changes);
  return opened;
}

Result<Filesystem::Opened> Filesystem::open(NodeId node, int flags, pid_t caller) {
  const auto pass = TRY(rename_lock_.enter());
  const bool settled = retries_.is_settled(caller, node);
  const bool held = retries_.attributes(caller, node).has_value();
  auto opened = open_node(node, flags, caller);
  // A held file is lost only with its connection, and ENOENT would deny the file that replaced it.
  if (opened.code() != ESTALE || held) return opened;
  if (!settled) {
    retries_.begin(caller, node);
    return opened;
  }
  // If the name still leads to the node, it is the root that is stale.
  const NodeTable::Facts facts = TRY(nodes_.facts(node));
  for (const RelPath& path : facts.paths) {
    const Attr attr = TRY(tree_.stat(path));
    if (attr.is_same(facts.id, facts.type)) return opened;
  }
  return os_error("open", ENOENT);
}

Result<Filesystem::Opened> Filesystem::open_node(NodeId node, int flags, pid_t caller) {
  const bool reads = (flags & (O_ACCMODE | O_TRUNC)) == O_RDONLY;
  const int access = reads ? O_RDONLY : flags & (O_ACCMODE | O_TRUNC | O_APPEND);
  const NodeTable::Facts facts = TRY(nodes_.facts(node));
  const std::optional<RelPath> path = retries_.path_to(caller, node);
  std::unique_ptr<File> file = retries_.finish(caller, node);
  if (!file || !path)
    file = TRY(open_by_name(facts, access));
  else if (!reads)
    file = TRY(tree_.open(*path, {.flags = access, .expected = facts.id, .held = true}));
  const Attr attr = TRY(file->stat());
  nodes_.set_shown(node, attr);
  return finish_open(node, std::move(file), flags, attr);
}

Result<std::unique_ptr<File>> Filesystem::open_by_name(const NodeTable::Facts& facts, int flags) {
  for (const RelPath& path : facts.paths) {
    auto file = tree_.open(path, {.flags = flags, .expected = facts.id});
    if (!is_gone(file.code())) return file;
  }
  return os_error("open", ESTALE);
}

Filesystem::Opened Filesystem::finish_open(NodeId node, std::unique_ptr<File> file, int flags,
                                           const Attr& attr) {
  const auto handle = std::make_shared<FileHandle>();
  handle->writable = (flags & (O_ACCMODE | O_CREAT | O_TRUNC)) != O_RDONLY;
  handle->mappable = (flags & O_ACCMODE) == O_RDWR;
  handle->awaits_close = handle->writable;
  handle->file = std::move(file);

  Opened opened{.handle = handle.get(), .bypass_pages = handle->file->is_snapshot()};
  // An observed Tree reports a change that leaves the stamp as it was.
  const bool stamp_tells = observed_ || attr.stamp().is_settled(wall_clock_ns());
  const bool usable = stamp_tells && !opened.bypass_pages;
  opened.keep_pages =
      nodes_.open(node, handle, usable ? std::optional(attr.stamp()) : std::nullopt);
  if (observed_ && !attr.watched && opened.keep_pages) invalidator_.expire_pages(node);
  return opened;
}

Result<std::string> Filesystem::read(NodeId node, FileHandle& handle, uint64_t offset,
                                     size_t size) {
  auto data = handle.file->read(offset, size);
  if (observed_ && !nodes_.is_watched(node)) invalidator_.expire_pages(node);
  return data;
}

// What was written through a memory map may be in the kernel's pages only, where the Tree has a
// hole.
Result<uint64_t> Filesystem::seek(NodeId node, FileHandle& handle, uint64_t offset, int whence) {
  const NodeTable::Facts facts = TRY(nodes_.facts(node));
  if (std::ranges::any_of(facts.handles, &FileHandle::mappable))
    return handle.file->File::seek(offset, whence);
  return handle.file->seek(offset, whence);
}

void Filesystem::release(NodeId node, FileHandle& handle) {
  // Writes through a memory map can follow the last close, and have no caller left to tell.
  if (handle.awaits_close)
    if (const Status stored = handle.file->flush(); !stored)
      spdlog::error("a write through a memory map was lost: {}", stored.error().message);
  locks_.release(node, handle);
  nodes_.close(node, &handle);
}

}  // namespace hermitfs
