#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/mutex.h"
#include "tree/tree.h"

namespace hermitfs {

using NodeId = uint64_t;
inline constexpr NodeId kRootNode = 1;

// The error for a folder that has lost its name. The kernel never sees it: see
// Filesystem::errno_for().
inline constexpr int kNameless = ENOANO;

// One open(2) through the mount.
struct FileHandle {
  std::unique_ptr<File> file;
  bool writable = false;
  bool mappable = false;  // for writing
  // A close is sure to follow, and to report what became of any change that is pipelined now.
  std::atomic<bool> awaits_close = false;
};

// What the kernel knows: its inodes and the names that lead to them. Ids are never reused. A folder
// or a symlink has one name, and gets another parent only when the kernel itself renames it. So its
// depth here is the depth from which the kernel follows "..", which the symlink rule relies on.
// Thread-safe.
class NodeTable {
 public:
  struct Name {
    NodeId parent = 0;
    std::string name;
    auto operator<=>(const Name&) const = default;
  };

  // A file's identity, and what the kernel was last told of it.
  struct Attributes {
    FileId id;
    Stamp stamp;
    uint16_t type = 0;
    uint16_t permissions = 0;
  };

  // A copy of what is known of a node.
  struct Details : Attributes {
    std::vector<RelPath> paths;  // the latest first
    std::vector<std::shared_ptr<FileHandle>> handles;
    bool removed = false;  // through the mount, with its last name
    bool is_open_folder = false;
  };

  NodeTable();

  // These two give kNameless if the folder, or one above it, has lost its name.
  Result<RelPath> path(NodeId folder) const;
  Result<RelPath> path(const Name& name) const;
  Result<Details> details(NodeId node) const;
  std::vector<Name> names(NodeId node) const;
  size_t count_names(NodeId node) const;
  std::optional<NodeId> find(const RelPath& path) const;
  std::vector<NodeId> find(const FileId& id) const;
  std::optional<NodeId> child(const Name& name) const;
  // The folders below `top`, and `top` itself unless it is the root.
  using Folders = std::vector<std::pair<RelPath, FileId>>;
  Folders folders_within(const RelPath& top) const;

  // Counts one lookup of the node for what `name` leads to.
  NodeId enter(const Name& name, const Attr& attr);
  void forget(NodeId node, uint64_t lookups);
  // Returns the node that had the name. Give `removed` if the kernel itself removed that file.
  std::optional<NodeId> remove(const Name& name, const std::optional<Attr>& removed = {});
  // For the kernel's own rename: `from` and `to` swap their nodes, if any. Returns the folders that
  // lose their name for good, since the kernel may or may not have had them under one of the two.
  std::vector<NodeId> exchange(const Name& from, const Name& to);

  // A folder that someone else renames loses its name here. It can get the new one as long as that
  // is in the same parent. This gives the folder's name, or the one that it lost.
  Result<Name> last_name(NodeId folder) const;
  // The nameless node, if any, of the folder for which `node` has just been made.
  std::optional<NodeId> find_renamed(NodeId node) const;
  // No effect unless `lost` is the name that the folder lost last.
  void restore_name(NodeId folder, const Name& lost, const std::string& name);

  // A node that someone else has taken a name from keeps it as its *former* name, so that inotify's
  // watches on the node can be told. This gives the present node first, and then the latest.
  std::vector<NodeId> present_and_former(const Name& name) const;
  // These two count former names too.
  std::vector<NodeId> parents(NodeId node) const;
  std::vector<NodeId> files_of(NodeId folder) const;
  // Counts a lookup of the node in `parent`, under any name. False, with no effect, if the kernel
  // has forgotten the node, or if it is a folder that has another parent.
  bool recall(NodeId node, NodeId parent);
  // The kernel has been told that the node lost `name`. A folder that it `removed` gets no other.
  void retire(NodeId node, const Name& name, bool removed);

  // Records the attributes that the kernel is given.
  void record_attributes(NodeId node, const Attr& attr);
  // The type and permissions among those; 0 for an unknown node.
  uint32_t mode(NodeId node) const;
  // Whether they were watched.
  bool is_watched(NodeId node) const;
  // Marks `top` and all below it as not watched. Returns the nodes that were watched or are open.
  // It adds all the folders to `folders`, if that is given.
  std::vector<NodeId> end_watches(NodeId top, std::vector<NodeId>* folders = nullptr);

  // For LocalChanges: what the kernel may be keeping because it was watched. Each is given once.
  struct Kept {
    std::vector<NodeId> attributes;
    std::vector<Name> names;      // not those of folders
    std::vector<NodeId> folders;  // all of them
  };
  bool take_kept_attributes(NodeId node);
  // At and below `top`. Unless `all_names`, it takes only the names of open files.
  Kept take_kept(NodeId top, bool all_names);

  // True if the kernel's pages of the file are still good. No `stamp` says that they never are.
  bool open(NodeId node, std::shared_ptr<FileHandle> handle, const std::optional<Stamp>& stamp);
  void close(NodeId node, const FileHandle* handle);
  // By +1 for an opendir(3), and -1 for its end.
  void count_open_folder(NodeId node, int change);
  // The next open drops the kernel's pages.
  void invalidate_pages(NodeId node);
  bool is_open(NodeId node) const;
  std::vector<NodeId> mappable_nodes() const;

 private:
  struct Node : Attributes {
    bool shared = false;  // among the file's hard links
    bool watched = false;
    // Unlike `watched`, these outlast a later answer, which the kernel may have taken first.
    bool attributes_kept = false;
    bool name_kept = false;
    bool removed = false;
    bool pages_valid = false;  // the kernel's pages are of `stamp`
    uint64_t lookups = 0;
    std::vector<const Name*> names;  // the keys in `by_name_`
  };

  Result<RelPath> path_of(const Name& name) const REQUIRES(mutex_);
  void attach(const Name& name, NodeId node) REQUIRES(mutex_);
  std::optional<NodeId> detach(const Name& name) REQUIRES(mutex_);
  // As detach(), where the kernel may still have the node under that name.
  std::optional<NodeId> lose(const Name& name) REQUIRES(mutex_);
  void forget_former_name(NodeId node) REQUIRES(mutex_);
  void collect(NodeId node) REQUIRES(mutex_);
  // `top` and all nodes below it.
  std::vector<NodeId> subtree(NodeId top) const REQUIRES(mutex_);

  mutable Mutex mutex_;
  std::unordered_map<NodeId, Node> nodes_ GUARDED_BY(mutex_);
  std::map<Name, NodeId> by_name_ GUARDED_BY(mutex_);
  std::unordered_multimap<FileId, NodeId> by_id_ GUARDED_BY(mutex_);  // all but folders
  std::map<NodeId, std::vector<std::shared_ptr<FileHandle>>> handles_ GUARDED_BY(mutex_);
  std::map<NodeId, std::vector<Name>> lost_names_ GUARDED_BY(mutex_);  // of folders, oldest first
  std::map<NodeId, Name> former_names_ GUARDED_BY(mutex_);
  std::set<std::pair<Name, NodeId>> by_former_name_ GUARDED_BY(mutex_);
  std::map<NodeId, int> open_folders_ GUARDED_BY(mutex_);
  NodeId last_id_ GUARDED_BY(mutex_) = kRootNode;
};

}  // namespace hermitfs
