#pragma once

#include <fcntl.h>

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "base/clock.h"
#include "base/unique_fd.h"
#include "fs/node_table.h"

namespace hermitfs {

// Takes the locks that programs ask of a mount on the files behind it, so that they also hold
// against programs that work beside the mount. It is for Files on a disk. Thread-safe.
//
// An `owner` is the kernel's name for the process, or open file, that a record lock belongs to.
class FileLocks {
 public:
  explicit FileLocks(const NodeTable& nodes) : nodes_(nodes) {}

  // As F_GETLK.
  Result<struct flock> test(NodeId node, const FileHandle& handle, uint64_t owner,
                            struct flock lock);
  // As F_SETLK, or with `wait` as F_SETLKW.
  Status set(NodeId node, const FileHandle& handle, uint64_t owner, struct flock lock, bool wait);
  // As flock(2).
  Status lock_whole(NodeId node, const FileHandle& handle, int operation);

  // Whether it is a SQLite "-shm" file, which only the mount's users change while they have locks.
  bool is_wal_index(NodeId node) const;

  // For each close(2), which drops all of the owner's record locks on the file.
  void close(NodeId node, uint64_t owner);
  // For the end of a handle.
  void release(NodeId node, const FileHandle& handle);

 private:
  struct Holder {
    UniqueFd file;                       // its own, since OFD locks belong to an open file
    const FileHandle* handle = nullptr;  // that it used last
    bool writable = false;
    // While it is not: its locks and unlocks so far, to be repeated on a writable `file`.
    std::vector<struct flock> read_locks;
    std::shared_ptr<UniqueFd> wal_claim;  // see claim_wal_index()
  };
  using Holders = std::map<uint64_t, Holder>;

  Result<Holder*> holder_for(NodeId node, const FileHandle& handle, uint64_t owner)
      REQUIRES(mutex_);
  Status claim_wal_index(NodeId node, Holder& holder) REQUIRES(mutex_);
  Status retry(NodeId node, const FileHandle& handle, bool wait, Clock::duration release_delay,
               const std::function<Status()>& attempt) const;

  const NodeTable& nodes_;
  Mutex mutex_;
  std::map<NodeId, Holders> holders_ GUARDED_BY(mutex_);
  std::set<const FileHandle*> flocked_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs
