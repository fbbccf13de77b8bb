#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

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
// or a symlink has one name, which changes only when the kernel itself renames it, so its depth
// here is the depth from which the kernel follows "..". Any thread may call.
class NodeTable {
 public:
  struct Name {
    NodeId parent = 0;
    std::string name;
    auto operator<=>(const Name&) const = default;
  };

  // A copy of what is known of a node.
  struct Facts {
    FileId id;
    uint32_t type = 0;
    std::vector<RelPath> paths;  // the latest first
    std::vector<std::shared_ptr<FileHandle>> handles;
    std::shared_ptr<const Attr> last_seen;  // if it was removed through the mount
    uint32_t permissions = 0;               // these two as last given to the kernel
    Stamp stamp;
    bool is_open_folder = false;
  };

  NodeTable();

  // kNameless for a folder that has lost its name.
  Result<RelPath> path(NodeId folder) const;
  Result<Facts> facts(NodeId node) const;
  // The names that lead to a node.
  std::vector<Name> names(NodeId node) const;
  std::optional<NodeId> find(const RelPath& path) const;
  std::vector<NodeId> find(const FileId& id) const;

  // Counts one lookup of the node for what `name` leads to.
  NodeId enter(const Name& name, const Attr& attr);
  void forget(NodeId node, uint64_t lookups);
  // Returns the node that had the name.
  std::optional<NodeId> remove(const Name& name, const std::optional<Attr>& last_seen = {});
  // `from` and `to` swap their nodes, if any.
  void exchange(const Name& from, const Name& to);

  // Records the attributes that the kernel is given.
  void set_shown(NodeId node, const Attr& attr);
  // Whether those were watched.
  bool is_watched(NodeId node) const;
  // Ends that for `top` and all below it, and returns those for which it held or that are open.
  std::vector<NodeId> end_watches(NodeId top);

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
  struct Node {
    FileId id;
    uint32_t type = 0;
    bool shared = false;  // among the file's hard links
    bool watched = false;
    uint32_t permissions = 0;
    int folder_handles = 0;
    Stamp stamp;
    uint64_t lookups = 0;
    std::vector<Name> names;
    std::vector<std::shared_ptr<FileHandle>> handles;
    std::optional<Stamp> pages;
    std::shared_ptr<const Attr> last_seen;
  };

  // These want `mutex_` held.
  Result<RelPath> path_of(const Name& name) const;
  void attach(const Name& name, NodeId node);
  std::optional<NodeId> detach(const Name& name);
  void collect(NodeId node);

  mutable std::mutex mutex_;
  std::unordered_map<NodeId, Node> nodes_;
  std::map<Name, NodeId> by_name_;
  std::unordered_multimap<FileId, NodeId> by_id_;  // all but folders
  std::set<NodeId> open_;
  NodeId last_id_ = kRootNode;
};

}  // namespace hermitfs
