#pragma once

#include <sys/stat.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fs/file_locks.h"
#include "fs/invalidator.h"
#include "fs/local_changes.h"
#include "fs/node_table.h"
#include "fs/rename_lock.h"
#include "fs/save_detector.h"
#include "fs/stale_retries.h"

namespace hermitfs {

// What each request from the kernel means for a Tree. Thread-safe. A `caller` is the thread
// that the request is for, or 0.
class Filesystem {
 public:
  using Name = NodeTable::Name;

  struct NodeInfo {
    NodeId node = 0;
    struct stat status {};
    double attribute_seconds = 0;  // for which the kernel may keep them
    double name_seconds = 0;
  };

  struct Opened {
    NodeInfo info;
    FileHandle* handle = nullptr;  // until release()
    bool keep_pages = false;
    bool bypass_pages = false;
  };

  // One opendir(3). The kernel makes its calls one at a time.
  struct FolderHandle {
    FolderCache::Items items;  // when it is new, null unless the kernel's copy of them is good
    bool uses_cache = false;   // the kernel's
  };

  // What the Tree said of a folder during one request. Empty if that request did not list it.
  struct Listing {
    RelPath folder;
    std::vector<Entry> entries;
    uint64_t changes = 0;  // the invalidator's count from before
  };

  // See MountOptions.
  Filesystem(Tree& tree, KernelNotifier& kernel, std::string root_path, bool observed)
      : tree_(tree),
        root_path_(std::move(root_path)),
        observed_(observed),
        invalidator_(nodes_, kernel) {}

  bool observed() const { return observed_; }
  NodeTable& nodes() { return nodes_; }
  Invalidator& invalidator() { return invalidator_; }
  LocalChanges& local_changes() { return local_changes_; }
  StaleRetries& retries() { return retries_; }
  // Unless it is observed, when the kernel keeps the locks.
  FileLocks& locks() { return locks_; }
  // See Mount::catch_up().
  void catch_up();
  // What to tell the kernel of a call that failed with `code`, on names in `folders`.
  int errno_for(int code, pid_t caller, std::initializer_list<NodeId> folders);

  // Each of these counts a lookup, which forget() takes back.
  Result<NodeInfo> look_up(const Name& name, pid_t caller = 0);
  // As look_up(), but a miss that the kernel may keep comes as node 0.
  Result<NodeInfo> look_up_or_miss(const Name& name, pid_t caller);
  // For a name that goes out with a listing; nothing where the kernel is to get the name alone.
  std::optional<NodeInfo> look_up_listed(const Name& name, const Listing& listing);
  Result<NodeInfo> make(const Name& name, uint32_t mode);
  Result<NodeInfo> symlink(const Name& name, const std::string& target);
  Result<NodeInfo> link(NodeId node, const Name& name, pid_t caller);
  Result<Opened> create(const Name& name, int flags, uint32_t mode, pid_t caller);
  void forget(NodeId node, uint64_t lookups);

  Status remove(const Name& name, bool folder);
  Status rename(const Name& from, const Name& to, unsigned flags);
  // Gives `folder`, and those above it, the names that others have renamed them to.
  Status follow_renames(NodeId folder);
  // What the kernel was last told of the node, which it may not keep. It never asks the Tree.
  Result<NodeInfo> as_last_seen(NodeId node);
  // `handle` may be null.
  Result<NodeInfo> stat(NodeId node, FileHandle* handle, pid_t caller = 0);
  Result<NodeInfo> change(NodeId node, FileHandle* handle, const AttrChange& change, pid_t caller);
  // Before a file changes its owner, or someone other than root changes its content. The kernel
  // leaves this to us: see take_over_device_io().
  Status clear_set_id(NodeId node, FileHandle* handle, pid_t caller);
  // Those in `user.`; change() sets and removes them.
  Result<Xattrs> xattrs(NodeId node, pid_t caller);
  Result<std::string> read_link(NodeId node, pid_t caller);
  std::unique_ptr<FolderHandle> open_folder(NodeId folder);
  // The items among which `offset` is an index. An `offset` of 0 lists the folder anew.
  Result<FolderCache::Items> read_folder(NodeId folder, FolderHandle& handle, uint64_t offset,
                                         Listing& listing);
  void release_folder(NodeId folder, const FolderHandle& handle);
  Status sync_folder(NodeId folder);
  Result<Space> space() { return tree_.space(); }

  Result<Opened> open(NodeId node, int flags, pid_t caller);
  Result<std::string> read(NodeId node, FileHandle& handle, uint64_t offset, size_t size);
  Result<uint64_t> seek(NodeId node, FileHandle& handle, uint64_t offset, int whence);
  void release(NodeId node, FileHandle& handle);

 private:
  struct Found {
    RelPath path;
    Attr attr;
  };

  // While it lives, no folder above the call's paths is renamed.
  struct Pinned {
    RenameLock::Pass pass;
    NodeTable::Details node;
    const RelPath& path(size_t name = 0) const { return (*pass)[name]; }
  };

  // `node` may be 0.
  Result<Pinned> pin(NodeId node, std::initializer_list<Name> names = {}, bool renames = false);
  Result<std::string> find_name(NodeId folder, const Name& last);
  // For a call on an open folder, which the kernel would not try again.
  template <class Work>
  auto in_open_folder(NodeId folder, const Work& work);
  Result<std::vector<FolderItem>> list(NodeId folder, Listing& listing);
  bool is_watched_folder(NodeId folder);
  Result<NodeInfo> stat_by_path(NodeId node, pid_t caller, bool may_follow);
  // A name that still leads to the node; ESTALE if there is none.
  Result<Found> locate(NodeId node, const NodeTable::Details& details);
  // As locate(), for a call by path. On its second walk, it accepts the node's replacement.
  Result<Found> locate_for(pid_t caller, NodeId node, const NodeTable::Details& details);
  Result<NodeInfo> look_up_once(const Name& name, pid_t caller);
  Result<NodeInfo> look_up_and_hold(const Name& name, const RelPath& path, pid_t caller);
  Result<NodeInfo> make_entry(const Name& name, const RelPath& path);
  Result<NodeInfo> make_held_entry(const Name& name, const RelPath& path, pid_t caller);
  // `changes` is the invalidator's count from before `attr` was read.
  NodeInfo describe(NodeId node, const RelPath& path, const Attr& attr, uint64_t changes);
  Result<std::unique_ptr<File>> open_by_name(const NodeTable::Details& details, int flags);
  Result<Opened> open_node(NodeId node, const NodeTable::Details& details, int flags, pid_t caller);
  void inherit_from_backup(const RelPath& heir, const FileId& id, const RelPath& place);
  Opened finish_open(NodeId node, std::unique_ptr<File> file, int flags, const Attr& attr);
  void check_after_rename(const RelPath& path);

  Tree& tree_;
  const std::string root_path_;
  const bool observed_;
  NodeTable nodes_;
  Invalidator invalidator_;
  LocalChanges local_changes_{nodes_, invalidator_};
  FileLocks locks_{nodes_};
  RenameLock rename_lock_;
  StaleRetries retries_;
  SaveDetector saves_;
};

}  // namespace hermitfs
