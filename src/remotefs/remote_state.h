#pragma once

#include "remotefs/foreseen_names.h"
#include "remotefs/lister.h"
#include "remotefs/slow_bursts.h"
#include "remotefs/xattr_cache.h"

namespace hermitfs {

class WriteBehind;

// The parts that a RemoteTree, its files and its prefetcher share. One lock covers the metadata, so
// that a request is queued and its pending change is recorded in one step.
struct RemoteState {
  RemoteState(Link& to_sandbox, const std::string& cache_folder)
      : link(to_sandbox), disk(cache_folder) {}

  Link& link;
  BlockCache blocks;  // these two have their own locks, which nest inside `mutex`
  DiskCache disk;
  Mutex mutex;
  FileClient client GUARDED_BY(mutex){link, mutex};
  InodeTable inodes GUARDED_BY(mutex){link.welcome().root.value_or(RootInfo{}).attr};
  WriteTracker writes GUARDED_BY(mutex){link.welcome().boot_id};
  OpenFiles files GUARDED_BY(mutex){link, client, inodes, blocks};
  CacheUpdater updater GUARDED_BY(mutex){link, inodes, blocks, disk, files, writes};
  Lister lister GUARDED_BY(mutex){client, inodes, updater};
  XattrCache xattrs GUARDED_BY(mutex){client};
  ForeseenNames foreseen GUARDED_BY(mutex){inodes};
  WriteBehind* behind GUARDED_BY(mutex) = nullptr;
  SlowBursts bursts GUARDED_BY(mutex);

  // As Lister::look_up(), with the deferred changes.
  Result<Attr> look_up(Lock& lock, const RelPath& path) REQUIRES(mutex);
  // Takes the answer to a change by path into the caches, and returns its error.
  Status apply(const msg::PathOp& request, Result<msg::Effects> effects, bool abandoned)
      REQUIRES(mutex);
  // After the answer to one of the file's changes has been applied.
  void count_answer(OpenFile& file) REQUIRES(mutex);
  // After the answer to a change at `path` that was not deferred.
  void waited_for_change(const RelPath& path) REQUIRES(mutex);

  // Nothing for a file whose creation is unanswered.
  std::optional<DiskCache::Key> disk_key(const Attr& attr, uint64_t index) const REQUIRES(mutex) {
    const auto id = inodes.sandbox_id(attr.id);
    return id ? std::optional(DiskCache::Key{*id, attr.stamp(), index}) : std::nullopt;
  }
};

// Holds the state's mutex, and sends the requests that were queued meanwhile before it lets go.
class THREAD_ANNOTATION(scoped_lockable) StateLock : public Lock {
 public:
  explicit StateLock(RemoteState& state) THREAD_ANNOTATION(acquire_capability(state.mutex))
      : Lock(state.mutex), client_(state.client), queued_(client_.queued()) {}
  ~StateLock() THREAD_ANNOTATION(release_capability()) {
    if (client_.queued() != queued_) client_.flush(*this);
  }

 private:
  FileClient& client_;
  const uint64_t queued_;
};

// Whether the sandbox is sure to allow what takes these of the owner's permissions. The host's
// kernel has checked them, but not for root.
inline bool is_sure_to_allow(const Attr& attr, uint32_t permissions) {
  return attr.owned && (attr.mode & permissions) == permissions;
}

// Makes `attr` what the change will make it, but for extended attributes.
void foresee_change(Attr& attr, const AttrChange& change, int64_t now_ns);

// For a caller that abandoned a change under way. EINTR would say that nothing happened.
inline Error outcome_unknown(const Error& error) { return {EIO, error.message}; }

}  // namespace hermitfs
