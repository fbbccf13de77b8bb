#include "fs/callbacks.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>

#include "fs/answer.h"
#include "fs/event_relay.h"
#include "fs/filesystem.h"
#include "fs/folder_callbacks.h"
#include "fs/replay_callbacks.h"
#include "tree/xattrs.h"

namespace hermitfs {
namespace {

using NodeInfo = Filesystem::NodeInfo;
using OwnCall = EventSource::OwnCall;

template <class Work>
void answer_entry(fuse_req_t request, NodeId parent, const Work& work) {
  const auto reply = [request](Filesystem& filesystem, const NodeInfo& info) {
    const fuse_entry_param entry = entry_of(info);
    if (fuse_reply_entry(request, &entry) != 0) filesystem.forget(info.node, 1);
  };
  answer(request, work, reply, {parent});
}

// For a call that makes `name`.
template <class Work>
void answer_new_entry(fuse_req_t request, const NodeTable::Name& name, const Work& work) {
  answer_entry(request, name.parent, [&](Filesystem& fs) {
    return events_of(request).change_names({name}, [&] { return work(fs, name); });
  });
}

template <class Work>
void answer_attr(fuse_req_t request, const Work& work) {
  answer(request, work, [request](Filesystem&, const NodeInfo& info) {
    fuse_reply_attr(request, &info.status, info.attribute_seconds);
  });
}

void on_init(void* data, fuse_conn_info* connection) {
  // Unobserved, the kernel must compare times at every read. Observed, the files are far away, and
  // the kernel keeps their locks.
  if (static_cast<CallbackData*>(data)->filesystem->observed())
    connection->want &= ~(FUSE_CAP_AUTO_INVAL_DATA | FUSE_CAP_POSIX_LOCKS | FUSE_CAP_FLOCK_LOCKS);
  connection->want &= ~(FUSE_CAP_HANDLE_KILLPRIV | FUSE_CAP_SPLICE_READ);
  connection->max_background = 64;
}

void on_lookup(fuse_req_t request, fuse_ino_t parent, const char* name) {
  events_of(request).note_caller(caller_of(request), fuse_req_ctx(request)->uid);
  answer_entry(request, parent, [&](Filesystem& fs) {
    return fs.look_up_or_miss({parent, name}, caller_of(request));
  });
}

void on_forget(fuse_req_t request, fuse_ino_t node, uint64_t lookups) {
  filesystem_of(request).forget(node, lookups);
  fuse_reply_none(request);
}

void on_getattr(fuse_req_t request, fuse_ino_t node, fuse_file_info* info) {
  answer_attr(request, [&](Filesystem& fs) {
    if (node == kRootNode) fs.local_changes().refresh_at_root();
    return fs.stat(node, info != nullptr ? held_by<FileHandle>(info) : nullptr, caller_of(request));
  });
}

Result<AttrChange> change_of(const struct stat& wanted, int which) {
  const auto has = [which](int flag) { return (which & flag) != 0; };
  if ((has(FUSE_SET_ATTR_UID) && wanted.st_uid != ::getuid()) ||
      (has(FUSE_SET_ATTR_GID) && wanted.st_gid != ::getgid()))
    return Error{EPERM, "owners are not carried"};
  const auto time = [](const timespec& at, bool now) {
    return now ? AttrChange::kNow : to_ns(at.tv_sec, at.tv_nsec);
  };
  AttrChange change;
  if (has(FUSE_SET_ATTR_MODE)) change.mode = wanted.st_mode & ALLPERMS;
  if (has(FUSE_SET_ATTR_SIZE)) change.size = wanted.st_size;
  if (has(FUSE_SET_ATTR_ATIME))
    change.atime_ns = time(wanted.st_atim, has(FUSE_SET_ATTR_ATIME_NOW));
  if (has(FUSE_SET_ATTR_MTIME))
    change.mtime_ns = time(wanted.st_mtim, has(FUSE_SET_ATTR_MTIME_NOW));
  return change;
}

// Before a change to a file's content, through which root alone keeps its set-id bits.
Status before_write(fuse_req_t request, fuse_ino_t node, FileHandle* handle) {
  if (fuse_req_ctx(request)->uid == 0) return {};
  return filesystem_of(request).clear_set_id(node, handle, caller_of(request));
}

void on_setattr(fuse_req_t request, fuse_ino_t node, struct stat* wanted, int which,
                fuse_file_info* info) {
  answer_attr(request, [&](Filesystem& fs) -> Result<NodeInfo> {
    const AttrChange change = TRY(change_of(*wanted, which));
    FileHandle* handle = info != nullptr && change.size ? held_by<FileHandle>(info) : nullptr;
    const auto own = events_of(request).change_file(node, OwnCall::kContent);
    if (change.size) TRY(before_write(request, node, handle));
    if ((which & (FUSE_SET_ATTR_UID | FUSE_SET_ATTR_GID)) != 0)
      TRY(fs.clear_set_id(node, nullptr, caller_of(request)));
    if (change.fields() == AttrChange().fields()) return fs.stat(node, nullptr, caller_of(request));
    return fs.change(node, handle, change, caller_of(request));
  });
}

// With a `size` of 0, the caller asks only how much there is.
template <class Work>
void answer_xattr(fuse_req_t request, size_t size, const Work& work) {
  answer(request, work, [&](Filesystem&, const std::string& data) {
    if (size == 0)
      fuse_reply_xattr(request, data.size());
    else if (size < data.size())
      fuse_reply_err(request, ERANGE);
    else
      fuse_reply_buf(request, data.data(), data.size());
  });
}

// `ls -l` stops asking for ACLs and labels after one EOPNOTSUPP, but not after ENODATA.
void on_getxattr(fuse_req_t request, fuse_ino_t node, const char* name, size_t size) {
  if (!is_user_xattr(name)) return void(fuse_reply_err(request, EOPNOTSUPP));
  answer_xattr(request, size, [&](Filesystem& fs) -> Result<std::string> {
    Xattrs xattrs = TRY(fs.xattrs(node, caller_of(request)));
    const auto found = std::ranges::find(xattrs, std::string_view(name), &Xattr::name);
    const int problem = found == xattrs.end() ? ENODATA : found->problem;
    if (problem != 0) return os_error("getxattr", problem);
    return std::move(found->value);
  });
}

void on_listxattr(fuse_req_t request, fuse_ino_t node, size_t size) {
  answer_xattr(request, size, [&](Filesystem& fs) -> Result<std::string> {
    std::string names;
    for (const Xattr& xattr : TRY(fs.xattrs(node, caller_of(request))))
      names.append(xattr.name).push_back('\0');
    return names;
  });
}

void answer_xattr_change(fuse_req_t request, fuse_ino_t node, const XattrChange& change) {
  answer_status(request, [&](Filesystem& fs) -> Status {
    if (!is_user_xattr(change.name)) return os_error("setxattr", EOPNOTSUPP);
    const auto own = events_of(request).change_file(node, OwnCall::kContent);
    TRY(fs.change(node, nullptr, {.xattr = change}, caller_of(request)));
    return {};
  });
}

void on_setxattr(fuse_req_t request, fuse_ino_t node, const char* name, const char* value,
                 size_t size, int flags) {
  answer_xattr_change(request, node, {name, std::string(value, size), flags});
}

void on_removexattr(fuse_req_t request, fuse_ino_t node, const char* name) {
  answer_xattr_change(request, node, {name});
}

void on_readlink(fuse_req_t request, fuse_ino_t node) {
  answer(
      request, [&](Filesystem& fs) { return fs.read_link(node, caller_of(request)); },
      [&](Filesystem&, const std::string& target) {
        fuse_reply_readlink(request, target.c_str());
      });
}

void on_mknod(fuse_req_t request, fuse_ino_t parent, const char* name, mode_t mode, dev_t) {
  answer_new_entry(request, {parent, name},
                   [&](Filesystem& fs, const auto& made) { return fs.make(made, mode); });
}

void on_mkdir(fuse_req_t request, fuse_ino_t parent, const char* name, mode_t mode) {
  on_mknod(request, parent, name, S_IFDIR | mode, 0);
}

template <bool kFolder>
void on_remove(fuse_req_t request, fuse_ino_t parent, const char* name) {
  const NodeTable::Name removed{parent, name};
  const auto remove = [&](Filesystem& fs) {
    return events_of(request).change_names({removed}, [&] { return fs.remove(removed, kFolder); });
  };
  answer_status(request, remove, {parent});
}

void on_symlink(fuse_req_t request, const char* target, fuse_ino_t parent, const char* name) {
  answer_new_entry(request, {parent, name},
                   [&](Filesystem& fs, const auto& made) { return fs.symlink(made, target); });
}

void on_rename(fuse_req_t request, fuse_ino_t parent, const char* name, fuse_ino_t new_parent,
               const char* new_name, unsigned flags) {
  const NodeTable::Name from{parent, name};
  const NodeTable::Name to{new_parent, new_name};
  const auto rename = [&](Filesystem& fs) {
    return events_of(request).change_names({from, to}, [&] { return fs.rename(from, to, flags); });
  };
  answer_status(request, rename, {parent, new_parent});
}

void on_link(fuse_req_t request, fuse_ino_t node, fuse_ino_t parent, const char* name) {
  answer_new_entry(request, {parent, name}, [&](Filesystem& fs, const auto& made) {
    return fs.link(node, made, caller_of(request));
  });
}

void fill(fuse_file_info& info, const Filesystem& fs, const Filesystem::Opened& opened) {
  info.fh = reinterpret_cast<uint64_t>(opened.handle);
  info.keep_cache = opened.keep_pages;
  info.direct_io = opened.bypass_pages;
  // A reader's close matters only where it drops locks that FileLocks holds.
  info.noflush = !opened.handle->writable && fs.observed();
}

void on_open(fuse_req_t request, fuse_ino_t node, fuse_file_info* info) {
  answer(
      request,
      [&](Filesystem& fs) {
        const auto own = (info->flags & O_TRUNC) != 0
                             ? events_of(request).change_file(node, OwnCall::kContent)
                             : nullptr;
        return fs.open(node, info->flags, caller_of(request));
      },
      [&](Filesystem& fs, const Filesystem::Opened& opened) {
        fill(*info, fs, opened);
        if (fuse_reply_open(request, info) != 0) fs.release(node, *opened.handle);
      });
}

void on_create(fuse_req_t request, fuse_ino_t parent, const char* name, mode_t mode,
               fuse_file_info* info) {
  answer(
      request,
      [&](Filesystem& fs) {
        const NodeTable::Name made{parent, name};
        return events_of(request).change_names(
            {made}, [&] { return fs.create(made, info->flags, mode, caller_of(request)); });
      },
      [&](Filesystem& fs, const Filesystem::Opened& opened) {
        fill(*info, fs, opened);
        const fuse_entry_param entry = entry_of(opened.info);
        if (fuse_reply_create(request, &entry, info) == 0) return;
        fs.release(entry.ino, *opened.handle);
        fs.forget(entry.ino, 1);
      },
      {parent});
}

void on_read(fuse_req_t request, fuse_ino_t node, size_t size, off_t offset, fuse_file_info* info) {
  Invalidator& invalidator = filesystem_of(request).invalidator();
  invalidator.begin_read(node);
  answer_data(request, [&](Filesystem& fs) {
    return fs.read(node, *held_by<FileHandle>(info), offset, size);
  });
  invalidator.end_read(node);
}

void on_write(fuse_req_t request, fuse_ino_t node, const char* data, size_t size, off_t offset,
              fuse_file_info* info) {
  FileHandle& handle = *held_by<FileHandle>(info);
  handle.awaits_close = true;
  const bool appends = (info->flags & O_APPEND) != 0 && info->writepage == 0;
  answer(
      request,
      [&](Filesystem&) -> Status {
        const auto own = events_of(request).change_file(node, OwnCall::kContent);
        TRY(before_write(request, node, &handle));
        return appends ? handle.file->append({data, size})
                       : handle.file->write(offset, {data, size});
      },
      [&](Filesystem&, Done) { fuse_reply_write(request, size); });
}

void on_fallocate(fuse_req_t request, fuse_ino_t node, int mode, off_t offset, off_t length,
                  fuse_file_info* info) {
  answer_status(request, [&](Filesystem&) -> Status {
    const auto own = events_of(request).change_file(node, OwnCall::kContent);
    TRY(before_write(request, node, held_by<FileHandle>(info)));
    return held_by<FileHandle>(info)->file->allocate(mode, offset, length);
  });
}

void on_lseek(fuse_req_t request, fuse_ino_t node, off_t offset, int whence, fuse_file_info* info) {
  answer(
      request,
      [&](Filesystem& fs) { return fs.seek(node, *held_by<FileHandle>(info), offset, whence); },
      [&](Filesystem&, uint64_t found) { fuse_reply_lseek(request, static_cast<off_t>(found)); });
}

void on_getlk(fuse_req_t request, fuse_ino_t node, fuse_file_info* info, struct flock* lock) {
  answer(
      request,
      [&](Filesystem& fs) {
        return fs.locks().test(node, *held_by<FileHandle>(info), info->lock_owner, *lock);
      },
      [&](Filesystem&, const struct flock& found) { fuse_reply_lock(request, &found); });
}

// Any signal ends the wait for a lock.
template <class Take>
void answer_lock(fuse_req_t request, fuse_ino_t node, fuse_file_info* info, bool unlocks,
                 const Take& take) {
  answer_status(request, [&](Filesystem& fs) -> Status {
    const InterruptScope scope([request] { return fuse_req_interrupted(request) != 0; });
    const FileHandle& handle = *held_by<FileHandle>(info);
    TRY(take(fs.locks(), handle));
    if (unlocks || fs.locks().is_wal_index(node)) return {};
    // The last holder may have written too recently for the file's time to have moved.
    if (!TRY(handle.file->stat()).stamp().is_settled(wall_clock_ns()))
      fs.invalidator().drop_pages_now(node);
    return {};
  });
}

void on_setlk(fuse_req_t request, fuse_ino_t node, fuse_file_info* info, struct flock* lock,
              int wait) {
  answer_lock(request, node, info, lock->l_type == F_UNLCK,
              [&](FileLocks& locks, const FileHandle& handle) {
                return locks.set(node, handle, info->lock_owner, *lock, wait != 0);
              });
}

void on_flock(fuse_req_t request, fuse_ino_t node, fuse_file_info* info, int operation) {
  answer_lock(request, node, info, (operation & LOCK_UN) != 0,
              [&](FileLocks& locks, const FileHandle& handle) {
                return locks.lock_whole(node, handle, operation);
              });
}

// For closing descriptors of the file behind the mount.
std::shared_ptr<void> own_close(fuse_req_t request, fuse_ino_t node, const FileHandle& handle) {
  return handle.writable ? events_of(request).change_file(node, OwnCall::kClose) : nullptr;
}

void on_flush(fuse_req_t request, fuse_ino_t node, fuse_file_info* info) {
  if (info->fh == 0) return void(fuse_reply_err(request, 0));  // see replayed::on_open()
  FileHandle& handle = *held_by<FileHandle>(info);
  {
    const auto own = own_close(request, node, handle);
    filesystem_of(request).locks().close(node, info->lock_owner);
  }
  handle.awaits_close = false;
  answer_status(request, [&](Filesystem&) { return handle.file->flush(); });
}

void on_fsync(fuse_req_t request, fuse_ino_t, int, fuse_file_info* info) {
  answer_status(request, [&](Filesystem&) { return held_by<FileHandle>(info)->file->sync(); });
}

void on_release(fuse_req_t request, fuse_ino_t node, fuse_file_info* info) {
  answer_status(request, [&](Filesystem& fs) {
    if (info->fh == 0) return Status();  // see replayed::on_open()
    const auto own = own_close(request, node, *held_by<FileHandle>(info));
    fs.release(node, *held_by<FileHandle>(info));
    return Status();
  });
}

void on_statfs(fuse_req_t request, fuse_ino_t) {
  answer(
      request, [](Filesystem& fs) { return fs.space(); },
      [&](Filesystem&, const Space& space) {
        const struct statvfs status {
          .f_bsize = space.block_size, .f_frsize = space.block_size, .f_blocks = space.blocks,
          .f_bfree = space.free_blocks, .f_bavail = space.available_blocks, .f_files = space.files,
          .f_ffree = space.free_files, .f_namemax = RelPath::kMaxName,
        };
        fuse_reply_statfs(request, &status);
      });
}

// Every kind of request that the Replayer's helper causes is routed by this.
template <auto kOrdinary, auto kReplayed, class... Arguments>
void by_caller(fuse_req_t request, Arguments... arguments) {
  const bool is_replay = events_of(request).replayer().is_helper(caller_of(request));
  (is_replay ? kReplayed : kOrdinary)(request, arguments...);
}

}  // namespace

fuse_lowlevel_ops filesystem_callbacks() {
  return {
      .init = on_init,
      .lookup = by_caller<&on_lookup, &replayed::on_lookup>,
      .forget = on_forget,
      .getattr = by_caller<&on_getattr, &replayed::on_getattr>,
      .setattr = by_caller<&on_setattr, &replayed::on_setattr>,
      .readlink = on_readlink,
      .mknod = by_caller<&on_mknod, &replayed::on_mknod>,
      .mkdir = by_caller<&on_mkdir, &replayed::on_mkdir>,
      .unlink = by_caller<&on_remove<false>, &replayed::on_remove>,
      .rmdir = by_caller<&on_remove<true>, &replayed::on_remove>,
      .symlink = on_symlink,
      .rename = by_caller<&on_rename, &replayed::on_rename>,
      .link = on_link,
      .open = by_caller<&on_open, &replayed::on_open>,
      .read = on_read,
      .write = on_write,
      .flush = on_flush,
      .release = on_release,
      .fsync = on_fsync,
      .opendir = on_opendir,
      .readdir = on_readdir,
      .releasedir = on_releasedir,
      .fsyncdir = on_fsyncdir,
      .statfs = by_caller<&on_statfs, &replayed::on_statfs>,
      .setxattr = on_setxattr,
      .getxattr = on_getxattr,
      .listxattr = on_listxattr,
      .removexattr = on_removexattr,
      .create = on_create,
      .getlk = on_getlk,
      .setlk = on_setlk,
      .flock = on_flock,
      .fallocate = on_fallocate,
      .readdirplus = on_readdirplus,
      .lseek = on_lseek,
  };
}

}  // namespace hermitfs
