#include "fs/filesystem.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/digest.h"
#include "policy/symlink_rule.h"
#include "tree/events.h"
#include "tree/temp_name.h"

namespace hermitfs {
namespace {

// Watched things are asked about this often, which lets the Tree check that no event went missing.
constexpr double kWatchedSeconds = 60;
// A file that keeps being replaced may be missing at the moment when the agent opens it.
constexpr int kHoldingTries = 8;

uint64_t inode_number(const FileId& id) {
  if (id.device == 0 && id.inode != 0) return id.inode;
  // Below 2^53, so that JavaScript's numbers hold it exactly.
  constexpr uint64_t kForeign = uint64_t{1} << 52;
  const FileId timeless{id.device, id.inode};
  const Digest mixed = Digest::of({reinterpret_cast<const char*>(&timeless), sizeof timeless});
  return kForeign | (mixed.low % kForeign);
}

struct stat status_of(const Attr& attr) {
  static const uid_t kUser = ::getuid();
  static const gid_t kGroup = ::getgid();
  struct stat status {};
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
  return status;
}

bool is_absence(int code) { return code == ENOENT || code == ENOTDIR; }

// What fstat(2) shows of something that was removed.
Attr as_removed(const NodeTable::Details& details) {
  return {.id = details.id,
          .mode = static_cast<uint32_t>(details.type | details.permissions),
          .size = details.stamp.size,
          .atime_ns = details.stamp.mtime_ns,
          .mtime_ns = details.stamp.mtime_ns,
          .ctime_ns = details.stamp.ctime_ns};
}

}  // namespace

void Filesystem::catch_up() {
  retries_.forget_lookups();
  invalidator_.catch_up();
}

// The kernel may have come to a nameless folder by a name that now leads to another, so it is sent
// on a second walk. If that ends there too, the call began in a folder that is gone.
int Filesystem::errno_for(int code, pid_t caller, std::initializer_list<NodeId> folders) {
  if (code == ENOSYS) return EIO;  // the kernel would never make that call again
  for (const NodeId folder : folders) {
    const bool missing = code == kNameless || (is_absence(code) && caller != 0);
    if (!observed_ || !missing || nodes_.path(folder).code() != kNameless) continue;
    // The folder may only have been renamed. The second walk then calls stat(), which follows it.
    invalidator_.drop_attributes_now(folder);
    code = kNameless;
  }
  if (code != kNameless) return code;
  if (retries_.is_retrying(caller)) return ENOENT;
  retries_.begin(caller, 0);
  return ESTALE;
}

Result<Filesystem::Pinned> Filesystem::pin(NodeId node, std::initializer_list<Name> names,
                                           bool renames) {
  Pinned pinned;
  const auto resolve = [&]() -> Result<RenameLock::Paths> {
    RenameLock::Paths paths;
    for (const Name& name : names) paths.push_back(TRY(nodes_.path(name)));
    if (node != 0) pinned.node = TRY(nodes_.details(node));
    paths.insert(paths.end(), pinned.node.paths.begin(), pinned.node.paths.end());
    return paths;
  };
  pinned.pass = TRY(rename_lock_.enter(resolve, renames));
  return pinned;
}

template <class Work>
auto Filesystem::in_open_folder(NodeId folder, const Work& work) {
  const auto attempt = [&]() -> decltype(work(RelPath())) {
    const Pinned pinned = TRY(pin(folder));
    return work(TRY(nodes_.path(folder)));
  };
  auto result = attempt();
  const auto is_lost = [&] { return result.code() == kNameless || is_absence(result.code()); };
  if (is_lost() && observed_ && follow_renames(folder)) result = attempt();
  if (is_lost()) result = os_error("folder", ENOENT);
  return result;
}

Result<Filesystem::Found> Filesystem::locate(NodeId node, const NodeTable::Details& details) {
  for (const RelPath& path : details.paths) {
    auto attr = tree_.stat(path);
    if (attr && (node == kRootNode || attr->is_same(details.id, details.type)))
      return Found{path, std::move(*attr)};
    if (!attr && !is_absence(attr.code())) return attr.error();
  }
  return os_error("inode", ESTALE);
}

Result<Filesystem::Found> Filesystem::locate_for(pid_t caller, NodeId node,
                                                 const NodeTable::Details& details) {
  auto found = locate(node, details);
  if (found.code() != ESTALE) return found;
  const auto path = retries_.path_to(caller, node);
  if (path) {
    Attr attr = TRY(tree_.stat(*path));
    attr.watched = false;
    if ((attr.mode & S_IFMT) == details.type) return Found{*path, std::move(attr)};
  }
  // A second walk looks a file up. Without that, this is a later call by an outdated name.
  if (retries_.is_revalidated(caller, node) && (path || details.type != S_IFREG))
    return os_error("inode", ENOENT);
  retries_.begin(caller, node);
  return found;
}

Filesystem::NodeInfo Filesystem::describe(NodeId node, const RelPath& path, const Attr& attr,
                                          uint64_t changes) {
  NodeInfo info{node, status_of(attr)};
  if (EventSource* events = attr.is_folder() ? tree_.events() : nullptr) events->listen(path);
  if (attr.is_symlink())
    if (const auto target = contained_target(path, attr.target, root_path_))
      info.status.st_size = static_cast<off_t>(target->size());

  // The node is marked as watched before the count is read again, so a later change invalidates it.
  nodes_.record_attributes(node, attr);
  if (!observed_) local_changes_.described(node);
  if (attr.watched && invalidator_.changes() == changes && (observed_ || !nodes_.is_open(node)))
    info.attribute_seconds = kWatchedSeconds;
  // The kernel asks for a folder's attributes whenever it passes through, which checks the name.
  // At the end of a path it answers EISDIR without asking, so someone must report the name's loss.
  info.name_seconds = attr.is_folder() && observed_ ? kWatchedSeconds : info.attribute_seconds;
  // Its attributes can be found under another name, so asking for them does not check this one.
  if (attr.is_hard_linked()) info.name_seconds = 0;
  return info;
}

Result<Filesystem::NodeInfo> Filesystem::as_last_seen(NodeId node) {
  Attr attr = as_removed(TRY(nodes_.details(node)));
  attr.links = attr.is_folder() ? 1 : 0;
  return NodeInfo{node, status_of(attr)};
}

Result<Filesystem::NodeInfo> Filesystem::make_entry(const Name& name, const RelPath& path) {
  const uint64_t changes = invalidator_.changes();
  const auto attr = tree_.stat(path);
  if (!attr && is_absence(attr.code())) nodes_.remove(name);
  if (!attr) return attr.error();
  return describe(nodes_.enter(name, *attr), path, *attr, changes);
}

Result<Filesystem::NodeInfo> Filesystem::make_held_entry(const Name& name, const RelPath& path,
                                                         pid_t caller) {
  auto file = TRY(tree_.open(path, {.flags = O_RDONLY, .held = true}));
  Attr attr = TRY(file->stat());
  attr.watched = false;  // it may have lost this name already
  const NodeId node = nodes_.enter(name, attr);
  retries_.hold(caller, {node, attr, std::move(file)});
  return describe(node, path, attr, 0);
}

Result<Filesystem::NodeInfo> Filesystem::look_up(const Name& name, pid_t caller) {
  const NodeInfo info = TRY(look_up_once(name, caller));
  const auto earlier = observed_ ? nodes_.find_renamed(info.node) : std::nullopt;
  if (!earlier) return info;
  // Given the folder's earlier node, the kernel moves it here with the processes that are in it.
  nodes_.forget(info.node, 1);
  std::ignore = follow_renames(*earlier);
  return look_up_once(name, caller);
}

Result<Filesystem::NodeInfo> Filesystem::look_up_once(const Name& name, pid_t caller) {
  const Pinned pinned = TRY(pin(0, {name}));
  const RelPath& path = pinned.path();
  NodeInfo info = TRY(look_up_and_hold(name, path, caller));
  // What a second walk finds is trusted for that call alone.
  if (retries_.looked_up(caller, info.node, path) && !S_ISDIR(info.status.st_mode))
    info.name_seconds = info.attribute_seconds = 0;
  return info;
}

Result<Filesystem::NodeInfo> Filesystem::look_up_and_hold(const Name& name, const RelPath& path,
                                                          pid_t caller) {
  for (int tries = 1;; ++tries) {
    const NodeInfo info = TRY(make_entry(name, path));
    if (!S_ISREG(info.status.st_mode) || !retries_.continues(caller)) return info;
    auto held = make_held_entry(name, path, caller);
    if (!held && (!is_gone(held.code()) || tries == kHoldingTries)) return info;
    nodes_.forget(info.node, 1);
    if (held) return held;
  }
}

Result<Filesystem::NodeInfo> Filesystem::make(const Name& name, uint32_t mode) {
  const Pinned pinned = TRY(pin(0, {name}));
  const RelPath& path = pinned.path();
  if (S_ISREG(mode))
    TRY(TRY(tree_.open(path, {O_WRONLY | O_CREAT | O_EXCL, mode}))->flush());
  else
    TRY(tree_.make(path, mode));
  return make_entry(name, path);
}

Result<Filesystem::NodeInfo> Filesystem::symlink(const Name& name, const std::string& target) {
  const Pinned pinned = TRY(pin(0, {name}));
  const RelPath& path = pinned.path();
  TRY(tree_.symlink(path, target));
  return make_entry(name, path);
}

Result<Filesystem::NodeInfo> Filesystem::link(NodeId node, const Name& name, pid_t caller) {
  const Pinned pinned = TRY(pin(node, {name}));
  const RelPath& path = pinned.path();
  const Found existing = TRY(locate_for(caller, node, pinned.node));
  TRY(tree_.link(existing.path, path));
  invalidator_.drop_attributes_now(node);  // the new name may get another node
  return make_entry(name, path);
}

Status Filesystem::remove(const Name& name, bool folder) {
  const Pinned pinned = TRY(pin(0, {name}));
  const RelPath& path = pinned.path();
  const Attr before = TRY(tree_.stat(path));
  TRY(folder ? tree_.rmdir(path) : tree_.unlink(path));
  nodes_.remove(name, before);
  return {};
}

Result<Filesystem::NodeInfo> Filesystem::stat(NodeId node, FileHandle* handle, pid_t caller) {
  const uint64_t changes = invalidator_.changes();
  if (node == kRootNode) return describe(node, {}, TRY(tree_.stat({})), changes);  // never waits
  if (handle != nullptr) return describe(node, {}, TRY(handle->file->stat()), changes);
  return stat_by_path(node, caller, observed_);
}

Result<Filesystem::NodeInfo> Filesystem::stat_by_path(NodeId node, pid_t caller, bool may_follow) {
  const uint64_t changes = invalidator_.changes();
  Pinned pinned = TRY(pin(node));
  const NodeTable::Details& details = pinned.node;
  const auto held = retries_.attributes(caller, node);
  const auto found = locate(node, details);
  if (found) return describe(node, found->path, found->attr, changes);
  if (found.code() == ESTALE && !details.handles.empty()) {
    // fstat() and stat() look alike here. Only the first may be answered from an open file, so the
    // name must be gone from the kernel's cache too.
    for (const RelPath& path : details.paths) invalidator_.name_changed(path);
    Result<Attr> attr = details.handles.back()->file->stat();
    if (attr) {
      attr->watched = false;
      return describe(node, {}, *attr, changes);
    }
    // Someone else's open file, lost with its connection, must not fail a call by name.
    if (attr.code() != ESTALE) return attr.error();
    if (held) return describe(node, {}, *held, changes);
    retries_.begin(caller, node);
    return attr.error();
  }
  if (details.removed) return describe(node, {}, as_removed(details), changes);
  if (found.code() != ESTALE) return found.error();
  if (held) return describe(node, {}, *held, changes);
  // fstat() is not tried again, and nor is a second walk. At the root ESTALE is the true answer.
  const bool final = details.is_open_folder || retries_.is_revalidated(caller, node) ||
                     (details.paths.empty() && retries_.is_retrying(caller));
  if (!final) {
    retries_.begin(caller, node);
    return found.error();
  }
  // Not on a first walk, which may have come by the folder's old name and must not get through.
  if (may_follow && details.type == S_IFDIR) {
    pinned.pass.reset();
    std::ignore = follow_renames(node);
    return stat_by_path(node, caller, false);
  }
  for (const RelPath& path : details.paths) {
    if (const auto there = tree_.stat(path); there.code() == ESTALE) return there.error();
    if (details.is_open_folder) invalidator_.name_changed(path);
  }
  return describe(node, {}, as_removed(details), changes);
}

Result<Filesystem::NodeInfo> Filesystem::change(NodeId node, FileHandle* handle,
                                                const AttrChange& change, pid_t caller) {
  const uint64_t changes = invalidator_.changes();
  const Pinned pinned = TRY(pin(node));
  const NodeTable::Details& details = pinned.node;
  if (change.xattr) saves_.changed_xattrs(details.id);
  // The kernel names the handle only for ftruncate(), and not for fchmod() or futimens().
  if (handle != nullptr) handle->awaits_close = true;
  for (const auto& open : details.handles)
    if (handle == nullptr && open->awaits_close && !change.size) handle = open.get();
  if (handle != nullptr) return describe(node, {}, TRY(handle->file->change(change)), changes);

  const auto found =
      details.handles.empty() ? locate_for(caller, node, details) : locate(node, details);
  if (found) {
    TRY(tree_.change(found->path, change));
    // The change is made, even if the name leads to something else by now.
    const auto changed = locate(node, details);
    if (!changed && changed.code() != ESTALE) return changed.error();
    return describe(node, found->path, changed ? changed->attr : as_removed(details), changes);
  }
  if (found.code() != ESTALE || details.handles.empty()) return found.error();
  File& file = *details.handles.back()->file;
  const Attr attr = TRY(file.change(change));
  TRY(file.flush());
  return describe(node, {}, attr, changes);
}

Status Filesystem::clear_set_id(NodeId node, FileHandle* handle, pid_t caller) {
  // Without the group's right to execute, its bit marks mandatory locking instead.
  const auto privileges = [](uint32_t mode) -> uint32_t {
    return S_ISREG(mode) ? mode & (S_ISUID | ((mode & S_IXGRP) != 0 ? S_ISGID : 0)) : 0;
  };
  if (privileges(nodes_.mode(node)) == 0) return {};
  const uint32_t mode = TRY(stat(node, handle, caller)).status.st_mode;
  if (privileges(mode) == 0) return {};
  const auto changed = change(node, handle, {.mode = mode & ALLPERMS & ~privileges(mode)}, caller);
  // A writer who is not the owner may not change the mode, and then the write itself clears them.
  if (!changed && changed.code() != EPERM) return changed.error();
  invalidator_.drop_attributes_now(node);
  return {};
}

Result<Xattrs> Filesystem::xattrs(NodeId node, pid_t caller) {
  const Pinned pinned = TRY(pin(node));
  const NodeTable::Details& details = pinned.node;
  if (details.type != S_IFREG && details.type != S_IFDIR) return Xattrs();
  saves_.read_xattrs(details.id, caller);
  // A stat by name would wait for the answers to its writes.
  for (const auto& open : details.handles)
    if (open->awaits_close) return open->file->xattrs();
  const auto found =
      details.handles.empty() ? locate_for(caller, node, details) : locate(node, details);
  if (found) return tree_.xattrs(found->path);
  if (found.code() != ESTALE || details.handles.empty()) return found.error();
  return details.handles.back()->file->xattrs();
}

Result<std::string> Filesystem::read_link(NodeId node, pid_t caller) {
  const Pinned pinned = TRY(pin(node));
  const Found link = TRY(locate_for(caller, node, pinned.node));
  if (auto target = contained_target(link.path, link.attr.target, root_path_)) return *target;
  return Error{EACCES, "the link could lead out of the workspace"};
}

Result<std::vector<FolderItem>> Filesystem::list(NodeId folder, Listing& listing) {
  const auto inode_of = [this](NodeId node) -> Result<uint64_t> {
    if (node == kRootNode) return inode_number(TRY(tree_.stat({})).id);
    return inode_number(TRY(nodes_.details(node)).id);
  };
  return in_open_folder(folder, [&](const RelPath& path) -> Result<std::vector<FolderItem>> {
    listing = {.folder = path, .changes = invalidator_.changes()};
    listing.entries = TRY(tree_.list(path));
    const NodeId parent = folder == kRootNode ? folder : TRY(nodes_.last_name(folder)).parent;
    if (parent != folder) invalidator_.folders().count_listed_subfolder(parent);
    std::vector<FolderItem> items;
    items.reserve(listing.entries.size() + 2);
    items.push_back({".", TRY(inode_of(folder)), S_IFDIR});
    items.push_back({"..", TRY(inode_of(parent)), S_IFDIR});
    for (const auto& [name, attr] : listing.entries)
      if (!is_temp_name(name)) items.push_back({name, inode_number(attr.id), attr.mode & S_IFMT});
    return items;
  });
}

Status Filesystem::sync_folder(NodeId folder) {
  return in_open_folder(folder, [&](const RelPath& path) { return tree_.sync_folder(path); });
}

Result<Filesystem::Opened> Filesystem::create(const Name& name, int flags, uint32_t mode,
                                              pid_t caller) {
  const uint64_t changes = invalidator_.changes();
  const Pinned pinned = TRY(pin(0, {name}));
  const RelPath& path = pinned.path();
  auto file = tree_.open(path, {(flags & (O_ACCMODE | O_EXCL | O_TRUNC)) | O_CREAT, mode});
  if (file.code() == ELOOP) return os_error("open", ESTALE);  // a symlink now: look again
  if (!file) return file.error();
  const Attr attr = TRY((*file)->stat());
  saves_.created(attr.id, caller);
  inherit_from_backup(path, attr.id, path);
  const NodeId node = nodes_.enter(name, attr);
  Opened opened = finish_open(node, std::move(*file), flags | O_CREAT, attr);
  opened.info = describe(node, path, attr, changes);
  return opened;
}

Result<Filesystem::Opened> Filesystem::open(NodeId node, int flags, pid_t caller) {
  const Pinned pinned = TRY(pin(node));
  const std::optional<RelPath> looked_up = retries_.path_to(caller, node);
  const bool held = retries_.attributes(caller, node).has_value();
  auto opened = open_node(node, pinned.node, flags, caller);
  // A held file is lost only with its connection.
  if (opened.code() != ESTALE || held) return opened;
  // ENOENT only if the name is gone, or it would deny the file that has replaced this one.
  if (looked_up) TRY(tree_.stat(*looked_up));
  retries_.begin(caller, node);
  return opened;
}

Result<Filesystem::Opened> Filesystem::open_node(NodeId node, const NodeTable::Details& details,
                                                 int flags, pid_t caller) {
  const bool reads = (flags & (O_ACCMODE | O_TRUNC)) == O_RDONLY;
  const int access = reads ? O_RDONLY : flags & (O_ACCMODE | O_TRUNC | O_APPEND);
  const std::optional<RelPath> path = retries_.path_to(caller, node);
  std::unique_ptr<File> file = retries_.finish(caller, node);
  if (!file || !path)
    file = TRY(open_by_name(details, access));
  else if (!reads)
    file = TRY(tree_.open(*path, {.flags = access, .expected = details.id, .held = true}));
  const Attr attr = TRY(file->stat());
  nodes_.record_attributes(node, attr);
  return finish_open(node, std::move(file), flags, attr);
}

Result<std::unique_ptr<File>> Filesystem::open_by_name(const NodeTable::Details& details,
                                                       int flags) {
  for (const RelPath& path : details.paths) {
    auto file = tree_.open(path, {.flags = flags, .expected = details.id});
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
  const bool stamp_is_reliable = observed_ || attr.stamp().is_settled(wall_clock_ns());
  const bool usable = stamp_is_reliable && !opened.bypass_pages;
  opened.keep_pages =
      nodes_.open(node, handle, usable ? std::optional(attr.stamp()) : std::nullopt);
  if (!observed_) local_changes_.opened(node);
  if (observed_ && !attr.watched && opened.keep_pages) invalidator_.expire_pages(node);
  return opened;
}

Result<std::string> Filesystem::read(NodeId node, FileHandle& handle, uint64_t offset,
                                     size_t size) {
  auto data = handle.file->read(offset, size);
  if (observed_ && !nodes_.is_watched(node)) invalidator_.expire_pages(node);
  return data;
}

// Data written through a memory map may be only in the kernel's pages, while the Tree has a hole
// there. So a file that can be mapped for writing counts as all data.
Result<uint64_t> Filesystem::seek(NodeId node, FileHandle& handle, uint64_t offset, int whence) {
  const NodeTable::Details details = TRY(nodes_.details(node));
  if (std::ranges::any_of(details.handles, &FileHandle::mappable))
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
