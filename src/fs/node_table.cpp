#include "fs/node_table.h"

#include <algorithm>

#include "policy/git_checks.h"

namespace hermitfs {
namespace {

Error stale_node() { return os_error("inode", ESTALE); }
Error nameless_folder() { return {kNameless, "the folder was moved or removed"}; }

}  // namespace

NodeTable::NodeTable() { nodes_[kRootNode] = {.type = S_IFDIR, .lookups = 1}; }

Result<RelPath> NodeTable::path_of(const Name& name) const {
  std::string text = name.name;
  for (NodeId at = name.parent; at != kRootNode;) {
    const auto folder = nodes_.find(at);
    if (folder == nodes_.end() || folder->second.names.empty()) return nameless_folder();
    if (text.size() > RelPath::kMaxLength) break;
    const Name& above = folder->second.names.front();
    text.insert(0, above.name + '/');
    at = above.parent;
  }
  return RelPath::parse(std::move(text));
}

Result<RelPath> NodeTable::path(NodeId folder) const {
  if (folder == kRootNode) return RelPath();
  const std::lock_guard lock(mutex_);
  const auto node = nodes_.find(folder);
  if (node == nodes_.end() || node->second.names.empty()) return nameless_folder();
  return path_of(node->second.names.front());
}

Result<NodeTable::Facts> NodeTable::facts(NodeId node) const {
  const std::lock_guard lock(mutex_);
  const auto found = nodes_.find(node);
  if (found == nodes_.end()) return stale_node();
  const Node& known = found->second;
  Facts facts{known.id,        known.type,        {},          known.handles,
              known.last_seen, known.permissions, known.stamp, known.folder_handles > 0};
  if (node == kRootNode) facts.paths.emplace_back();
  for (auto name = known.names.rbegin(); name != known.names.rend(); ++name) {
    if (auto path = path_of(*name)) facts.paths.push_back(std::move(*path));
    if (facts.paths.size() == 4) break;  // enough, of a file with thousands of links
  }
  return facts;
}

std::vector<NodeTable::Name> NodeTable::names(NodeId node) const {
  const std::lock_guard lock(mutex_);
  const auto found = nodes_.find(node);
  return found == nodes_.end() ? std::vector<Name>() : found->second.names;
}

std::optional<NodeId> NodeTable::find(const RelPath& path) const {
  const std::lock_guard lock(mutex_);
  NodeId at = kRootNode;
  for (const std::string_view name : path.names()) {
    const auto child = by_name_.find({at, std::string(name)});
    if (child == by_name_.end()) return std::nullopt;
    at = child->second;
  }
  return at;
}

std::vector<NodeId> NodeTable::find(const FileId& id) const {
  const std::lock_guard lock(mutex_);
  std::vector<NodeId> found;
  for (auto [at, end] = by_id_.equal_range(id); at != end; ++at) found.push_back(at->second);
  return found;
}

NodeId NodeTable::enter(const Name& name, const Attr& attr) {
  const std::lock_guard lock(mutex_);
  const auto fits = [&](NodeId id) { return attr.is_same(nodes_[id].id, nodes_[id].type); };
  NodeId id = 0;
  if (const auto known = by_name_.find(name); known != by_name_.end() && fits(known->second)) {
    id = known->second;
  } else {
    detach(name);
    const bool linkable = !attr.is_folder() && !attr.is_symlink();
    if (linkable && !is_checked_git_name(name.name))
      for (auto [at, end] = by_id_.equal_range(attr.id); at != end; ++at)
        if (nodes_[at->second].shared && fits(at->second)) id = at->second;
    if (id == 0) {
      id = ++last_id_;
      nodes_[id] = {.id = attr.id, .type = attr.mode & S_IFMT, .shared = linkable};
      if (!attr.is_folder()) by_id_.emplace(attr.id, id);
    }
    attach(name, id);
  }
  ++nodes_[id].lookups;
  return id;
}

void NodeTable::attach(const Name& name, NodeId id) {
  Node& node = nodes_[id];
  if (is_checked_git_name(name.name)) {
    while (!node.names.empty()) detach(Name(node.names.back()));
    node.shared = false;
  }
  node.names.push_back(name);
  node.last_seen.reset();
  by_name_[name] = id;
}

std::optional<NodeId> NodeTable::detach(const Name& name) {
  const auto entry = by_name_.extract(name);
  if (!entry) return std::nullopt;
  std::erase(nodes_[entry.mapped()].names, name);
  return entry.mapped();
}

void NodeTable::forget(NodeId node, uint64_t lookups) {
  const std::lock_guard lock(mutex_);
  const auto found = nodes_.find(node);
  if (found == nodes_.end() || node == kRootNode) return;
  found->second.lookups -= std::min(lookups, found->second.lookups);
  collect(node);
}

void NodeTable::collect(NodeId id) {
  const Node& node = nodes_[id];
  if (node.lookups > 0 || !node.handles.empty()) return;
  for (const Name& name : node.names) by_name_.erase(name);
  for (auto child = by_name_.lower_bound({id, {}});
       child != by_name_.end() && child->first.parent == id;)
    detach(Name(child++->first));
  for (auto [at, end] = by_id_.equal_range(node.id); at != end;)
    at = at->second == id ? by_id_.erase(at) : std::next(at);
  nodes_.erase(id);
}

std::optional<NodeId> NodeTable::remove(const Name& name, const std::optional<Attr>& last_seen) {
  const std::lock_guard lock(mutex_);
  const auto id = detach(name);
  if (id && last_seen && (last_seen->is_folder() || last_seen->links <= 1)) {
    Attr attr = *last_seen;
    attr.links = 0;
    attr.watched = false;
    nodes_[*id].last_seen = std::make_shared<const Attr>(std::move(attr));
    nodes_[*id].shared = false;  // its inode number is free for the next file
  }
  return id;
}

void NodeTable::exchange(const Name& from, const Name& to) {
  const std::lock_guard lock(mutex_);
  const auto moving = detach(from);
  const auto returning = detach(to);
  if (moving) attach(to, *moving);
  if (returning) attach(from, *returning);
}

void NodeTable::set_shown(NodeId node, const Attr& attr) {
  const std::lock_guard lock(mutex_);
  const auto found = nodes_.find(node);
  if (found == nodes_.end()) return;
  found->second.watched = attr.watched;
  found->second.permissions = attr.mode & ALLPERMS;
  found->second.stamp = attr.stamp();
}

bool NodeTable::is_watched(NodeId node) const {
  const std::lock_guard lock(mutex_);
  const auto found = nodes_.find(node);
  return found != nodes_.end() && found->second.watched;
}

std::vector<NodeId> NodeTable::end_watches(NodeId top) {
  const std::lock_guard lock(mutex_);
  std::vector<NodeId> ended;
  for (std::vector<NodeId> left{top}; !left.empty();) {
    const NodeId id = left.back();
    left.pop_back();
    const auto node = nodes_.find(id);
    if (node == nodes_.end()) continue;
    if (std::exchange(node->second.watched, false) || !node->second.handles.empty())
      ended.push_back(id);
    if (node->second.type != S_IFDIR) continue;
    for (auto child = by_name_.lower_bound({id, {}});
         child != by_name_.end() && child->first.parent == id; ++child)
      left.push_back(child->second);
  }
  return ended;
}

bool NodeTable::open(NodeId id, std::shared_ptr<FileHandle> handle,
                     const std::optional<Stamp>& stamp) {
  const std::lock_guard lock(mutex_);
  Node& node = nodes_.at(id);
  node.handles.push_back(std::move(handle));
  open_.insert(id);
  return std::exchange(node.pages, stamp) == stamp && stamp;
}

void NodeTable::close(NodeId id, const FileHandle* handle) {
  std::shared_ptr<FileHandle> closing;  // goes after the lock, as closing calls the Tree
  const std::lock_guard lock(mutex_);
  auto& handles = nodes_.at(id).handles;
  const auto found = std::ranges::find(handles, handle, &std::shared_ptr<FileHandle>::get);
  closing = std::move(*found);
  handles.erase(found);
  if (handles.empty()) open_.erase(id);
  collect(id);
}

void NodeTable::count_open_folder(NodeId id, int change) {
  const std::lock_guard lock(mutex_);
  if (const auto node = nodes_.find(id); node != nodes_.end())
    node->second.folder_handles += change;
}

void NodeTable::invalidate_pages(NodeId id) {
  const std::lock_guard lock(mutex_);
  if (const auto node = nodes_.find(id); node != nodes_.end()) node->second.pages.reset();
}

bool NodeTable::is_open(NodeId id) const {
  const std::lock_guard lock(mutex_);
  return open_.contains(id);
}

std::vector<NodeId> NodeTable::mappable_nodes() const {
  const std::lock_guard lock(mutex_);
  std::vector<NodeId> found;
  for (const NodeId id : open_)
    if (std::ranges::any_of(nodes_.at(id).handles, &FileHandle::mappable)) found.push_back(id);
  return found;
}

}  // namespace hermitfs
