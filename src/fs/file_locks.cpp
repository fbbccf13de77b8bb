#include "fs/file_locks.h"

#include <sys/file.h>

#include <algorithm>
#include <thread>

#include "base/interrupt.h"
#include "base/io.h"

namespace hermitfs {
namespace {

// A wait for a lock is a series of tries, since it must end when its caller gets a signal.
constexpr auto kLockRetryInterval = 2ms;
// The kernel tells of a file's last close only after that call has returned, so a lock that is
// taken may be about to come free. That is how most flocks end, and few record locks.
constexpr auto kFlockReleaseDelay = 300ms;
constexpr auto kRecordReleaseDelay = 30ms;

// Every SQLite connection holds a shared lock on this byte of a "-shm" file.
constexpr off_t kWalIndexUseByte = 128;
// Locks on such a file are moved this far up, clear of the claim on that byte.
constexpr off_t kWalIndexLockShift = off_t{1} << 62;

// A new open file description, where the file's permissions allow one.
Result<UniqueFd> reopen(const FileHandle& handle) {
  const int fd = handle.file->descriptor();
  const int access = ::fcntl(fd, F_GETFL) & O_ACCMODE;
  for (const int flags : {access == O_RDONLY ? O_RDONLY : O_RDWR, access})
    if (UniqueFd file(::open(proc_path(fd).c_str(), flags | O_CLOEXEC)); file) return file;
  return own_fd(::fcntl(fd, F_DUPFD_CLOEXEC, 0), "lock");
}

}  // namespace

Result<struct flock> FileLocks::test(NodeId node, const FileHandle& handle, uint64_t owner,
                                     struct flock lock) {
  const Lock held(mutex_);
  const Holder& holder = *TRY(holder_for(node, handle, owner));
  const off_t shift = is_wal_index(node) ? kWalIndexLockShift : 0;
  lock.l_start |= shift;
  lock.l_pid = 0;
  TRY(check_call(::fcntl(holder.file.get(), F_OFD_GETLK, &lock), "lock"));
  lock.l_start &= ~shift;
  lock.l_pid = std::max(lock.l_pid, 0);
  return lock;
}

Status FileLocks::set(NodeId node, const FileHandle& handle, uint64_t owner, struct flock lock,
                      bool wait) {
  lock.l_pid = 0;
  return retry(node, handle, wait, kRecordReleaseDelay, [&]() -> Status {
    const Lock held(mutex_);
    Holder& holder = *TRY(holder_for(node, handle, owner));
    if (is_wal_index(node)) {
      lock.l_start |= kWalIndexLockShift;
      if (lock.l_type != F_UNLCK) TRY(claim_wal_index(node, holder));
    }
    TRY(check_call(::fcntl(holder.file.get(), F_OFD_SETLK, &lock), "lock"));
    if (holder.writable) return {};
    std::erase_if(holder.read_locks, [&](const struct flock& earlier) {
      return earlier.l_start == lock.l_start && earlier.l_len == lock.l_len;
    });
    holder.read_locks.push_back(lock);
    return {};
  });
}

Status FileLocks::lock_whole(NodeId node, const FileHandle& handle, int operation) {
  {
    const Lock held(mutex_);
    flocked_.insert(&handle);
  }
  return retry(node, handle, (operation & LOCK_NB) == 0, kFlockReleaseDelay, [&] {
    return check_call(::flock(handle.file->descriptor(), operation | LOCK_NB), "flock");
  });
}

bool FileLocks::is_wal_index(NodeId node) const {
  const std::vector<NodeTable::Name> names = nodes_.names(node);
  return !names.empty() && names.front().name.ends_with("-shm");
}

void FileLocks::close(NodeId node, uint64_t owner) {
  const Lock held(mutex_);
  if (const auto found = holders_.find(node); found != holders_.end()) found->second.erase(owner);
}

void FileLocks::release(NodeId node, const FileHandle& handle) {
  const Lock held(mutex_);
  // Its descriptor may be closed only after the handle has left the node, where nobody waits for
  // it.
  if (flocked_.erase(&handle) > 0) ::flock(handle.file->descriptor(), LOCK_UN);
  const auto found = holders_.find(node);
  if (found == holders_.end()) return;
  std::erase_if(found->second, [&](const auto& entry) { return entry.second.handle == &handle; });
  if (found->second.empty()) holders_.erase(found);
}

Result<FileLocks::Holder*> FileLocks::holder_for(NodeId node, const FileHandle& handle,
                                                 uint64_t owner) {
  Holder& holder = holders_[node][owner];
  holder.handle = &handle;
  if (holder.file && (holder.writable || !handle.writable)) return &holder;
  UniqueFd file = TRY(reopen(handle));
  for (struct flock& lock : std::exchange(holder.read_locks, {}))
    TRY(check_call(::fcntl(file.get(), F_OFD_SETLK, &lock), "lock"));
  holder.file = std::move(file);
  holder.writable = handle.writable;
  return &holder;
}

// SQLite's connections in WAL mode share a memory map of this file, and a map through the mount is
// other memory than one beside it. So the mount's connections together lock out the others, who
// then find the database busy, and the other way round.
Status FileLocks::claim_wal_index(NodeId node, Holder& holder) {
  for (const auto& [owner, other] : holders_.at(node))
    if (!holder.wal_claim) holder.wal_claim = other.wal_claim;
  if (holder.wal_claim) return {};
  UniqueFd file = TRY(reopen(*holder.handle));
  struct flock lock = {
      .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = kWalIndexUseByte, .l_len = 1};
  if (!holder.writable) lock.l_type = F_RDLCK;
  TRY(check_call(::fcntl(file.get(), F_OFD_SETLK, &lock), "lock"));
  holder.wal_claim = std::make_shared<UniqueFd>(std::move(file));
  return {};
}

Status FileLocks::retry(NodeId node, const FileHandle& handle, bool wait,
                        Clock::duration release_delay,
                        const std::function<Status()>& attempt) const {
  const auto may_be_closed = [&](const std::shared_ptr<FileHandle>& other) {
    return other.get() != &handle && !other->awaits_close;
  };
  for (const auto deadline = Clock::now() + release_delay;;) {
    const Status locked = attempt();
    if (locked.code() != EAGAIN) return locked;
    if (wait) {
      TRY(InterruptScope::check());
    } else if (Clock::now() > deadline ||
               std::ranges::none_of(TRY(nodes_.details(node)).handles, may_be_closed)) {
      return attempt();
    }
    std::this_thread::sleep_for(kLockRetryInterval);
  }
}

}  // namespace hermitfs
