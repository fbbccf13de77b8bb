#include "fs/node_table.h"

#include <algorithm>

#include "base/maps.h"
#include "policy/git_checks.h"

namespace hermitfs {
namespace {
Error nameless_folder() { return {kNameless, "the folder was moved or removed"}; }
}  // namespace

NodeTable::NodeTable() { nodes_[kRootNode].type = S_IFDIR; }

Result<RelPath> NodeTable::path_of(const Name& name) const {
  std::string text = name.name;
  for (NodeId at = name.parent; at != kRootNode;) {
    const auto folder = nodes_.find(at);
    if (folder == nodes_.end() || folder->second.names.empty()) return nameless_folder();
    if (text.size() > RelPath::kMaxLength) break;
    const Name& above = *folder->second.names.front();
    text.insert(0, above.name + '/');
    at = above.parent;
  }
  return RelPath::parse(std::move(text));
}

Result<RelPath> NodeTable::path(const Name& name) const {
  const Lock lock(mutex_);
  return path_of(name);
}

Result<RelPath> NodeTable::path(NodeId folder) const {
  if (folder == kRootNode) return RelPath();
  const Lock lock(mutex_);
  const auto node = nodes_.find(folder);
  if (node == nodes_.end() || node->second.names.empty()) return nameless_folder();
  return path_of(*node->second.names.front());
}

Result<NodeTable::Details> NodeTable::details(NodeId node) const {
  const Lock lock(mutex_);
  const Node* known = find_ptr(nodes_, node);
  if (known == nullptr) return os_error("inode", ESTALE);
  Details details{{known->id, known->stamp, known->type, known->permissions}};
  details.removed = known->removed;
  details.is_open_folder = open_folders_.contains(node);
  if (handles_.contains(node)) details.handles = handles_.at(node);
  if (node == kRootNode) details.paths.emplace_back();
  for (auto name = known->names.rbegin(); name != known->names.rend(); ++name) {
    if (auto path = path_of(**name)) details.paths.push_back(std::move(*path));
    if (details.paths.size() == 4) break;  // enough, of a file with thousands of links
  }
  return details;
}

std::vector<NodeTable::Name> NodeTable::names(NodeId node) const {
  const Lock lock(mutex_);
  std::vector<Name> names;
  if (const Node* found = find_ptr(nodes_, node))
    for (const Name* name : found->names) names.push_back(*name);
  return names;
}

size_t NodeTable::count_names(NodeId node) const {
  const Lock lock(mutex_);
  const Node* found = find_ptr(nodes_, node);
  return found == nullptr ? 0 : found->names.size();
}

std::optional<NodeId> NodeTable::find(const RelPath& path) const {
  const Lock lock(mutex_);
  NodeId at = kRootNode;
  for (const std::string_view name : path.names()) {
    const auto child = by_name_.find({at, std::string(name)});
    if (child == by_name_.end()) return std::nullopt;
    at = child->second;
  }
  return at;
}

std::vector<NodeId> NodeTable::find(const FileId& id) const {
  const Lock lock(mutex_);
  std::vector<NodeId> found;
  for (auto [at, end] = by_id_.equal_range(id); at != end; ++at) found.push_back(at->second);
  return found;
}

std::optional<NodeId> NodeTable::child(const Name& name) const {
  const Lock lock(mutex_);
  const NodeId* node = find_ptr(by_name_, name);
  return node == nullptr ? std::nullopt : std::optional(*node);
}

NodeTable::Folders NodeTable::folders_within(const RelPath& top) const {
  const NodeId start = find(top).value_or(0);
  const Lock lock(mutex_);
  Folders found;
  for (const NodeId id : subtree(start))
    if (const Node& node = nodes_.at(id); node.type == S_IFDIR && !node.names.empty())
      if (auto path = path_of(*node.names.front())) found.emplace_back(std::move(*path), node.id);
  return found;
}

NodeId NodeTable::enter(const Name& name, const Attr& attr) {
  const Lock lock(mutex_);
  const auto fits = [&](const Node& node) { return attr.is_same(node.id, node.type); };
  const auto known = by_name_.find(name);
  NodeId id = known != by_name_.end() && fits(nodes_[known->second]) ? known->second : 0;
  if (id == 0) {
    if (known != by_name_.end()) lose(name);
    const bool linkable = !attr.is_folder() && !attr.is_symlink();
    if (linkable && !is_checked_git_name(name.name))
      for (auto [at, end] = by_id_.equal_range(attr.id); at != end; ++at)
        if (nodes_[at->second].shared && fits(nodes_[at->second])) id = at->second;
    if (id == 0) {
      id = ++last_id_;
      Node& made = nodes_[id];
      made.id = attr.id;
      made.type = attr.mode & S_IFMT;
      made.shared = linkable;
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
    while (!node.names.empty()) detach(*node.names.back());
    node.shared = false;
  }
  node.names.push_back(&by_name_.emplace(name, id).first->first);
  node.removed = false;
}

std::optional<NodeId> NodeTable::detach(const Name& name) {
  const auto entry = by_name_.extract(name);
  if (!entry) return std::nullopt;
  std::erase(nodes_[entry.mapped()].names, &entry.key());
  return entry.mapped();
}

std::optional<NodeId> NodeTable::lose(const Name& name) {
  const auto id = detach(name);
  if (!id) return id;
  if (nodes_[*id].type == S_IFDIR) lost_names_[*id].push_back(name);
  forget_former_name(*id);
  former_names_.emplace(*id, name);
  by_former_name_.emplace(name, *id);
  return id;
}

void NodeTable::forget_former_name(NodeId id) {
  if (const auto former = former_names_.extract(id)) by_former_name_.erase({former.mapped(), id});
}

void NodeTable::forget(NodeId node, uint64_t lookups) {
  const Lock lock(mutex_);
  const auto found = nodes_.find(node);
  if (found == nodes_.end() || node == kRootNode) return;
  found->second.lookups -= std::min(lookups, found->second.lookups);
  collect(node);
}

void NodeTable::collect(NodeId id) {
  const Node& node = nodes_[id];
  if (node.lookups > 0 || handles_.contains(id)) return;
  for (const Name* name : node.names) by_name_.erase(by_name_.find(*name));
  for (auto child = by_name_.lower_bound({id, {}});
       child != by_name_.end() && child->first.parent == id;)
    detach(child++->first);
  for (auto [at, end] = by_id_.equal_range(node.id); at != end;)
    at = at->second == id ? by_id_.erase(at) : std::next(at);
  lost_names_.erase(id);
  forget_former_name(id);
  nodes_.erase(id);
}

std::optional<NodeId> NodeTable::remove(const Name& name, const std::optional<Attr>& removed) {
  const Lock lock(mutex_);
  const auto id = lose(name);
  if (id && removed) forget_former_name(*id);
  if (id && removed && (removed->is_folder() || removed->links <= 1)) {
    Node& node = nodes_[*id];
    node.pages_valid &= std::exchange(node.stamp, removed->stamp()) == removed->stamp();
    node.removed = true;
    node.shared = false;  // its inode number is free for the next file
    lost_names_.erase(*id);
  }
  return id;
}

std::vector<NodeId> NodeTable::exchange(const Name& from, const Name& to) {
  const Lock lock(mutex_);
  std::vector<NodeId> doubtful;
  for (const auto& [id, lost] : lost_names_) {
    const auto is_renamed = [&](const Name& name) { return name == from || name == to; };
    const std::vector<const Name*>& names = nodes_[id].names;
    if (std::ranges::any_of(lost, is_renamed) || (!names.empty() && is_renamed(*names.front())))
      doubtful.push_back(id);
  }
  for (const NodeId id : doubtful) {
    if (!nodes_[id].names.empty()) detach(*nodes_[id].names.front());
    lost_names_.erase(id);
  }
  const auto moving = detach(from);
  const auto returning = detach(to);
  if (moving) attach(to, *moving);
  if (returning) attach(from, *returning);
  return doubtful;
}

Result<NodeTable::Name> NodeTable::last_name(NodeId folder) const {
  const Lock lock(mutex_);
  const auto node = nodes_.find(folder);
  if (node != nodes_.end() && !node->second.names.empty()) return *node->second.names.front();
  if (lost_names_.contains(folder)) return lost_names_.at(folder).back();
  return nameless_folder();
}

std::optional<NodeId> NodeTable::find_renamed(NodeId node) const {
  const Lock lock(mutex_);
  const Node& made = nodes_.at(node);
  if (made.type != S_IFDIR || made.lookups != 1 || made.names.empty()) return std::nullopt;
  for (const auto& [id, lost] : lost_names_)
    if (lost.back().parent == made.names.front()->parent && nodes_.at(id).names.empty() &&
        nodes_.at(id).id == made.id)
      return id;
  return std::nullopt;
}

void NodeTable::restore_name(NodeId folder, const Name& lost, const std::string& name) {
  const Lock lock(mutex_);
  const auto known = lost_names_.find(folder);
  if (known == lost_names_.end() || known->second.back() != lost || !nodes_[folder].names.empty())
    return;
  lose({lost.parent, name});
  attach({lost.parent, name}, folder);
}

std::vector<NodeId> NodeTable::present_and_former(const Name& name) const {
  const Lock lock(mutex_);
  std::vector<NodeId> found;
  for (auto former = by_former_name_.lower_bound({name, 0});
       former != by_former_name_.end() && former->first == name; ++former)
    found.push_back(former->second);
  if (const NodeId* present = find_ptr(by_name_, name)) found.push_back(*present);
  std::ranges::reverse(found);
  return found;
}

std::vector<NodeId> NodeTable::parents(NodeId id) const {
  const Lock lock(mutex_);
  std::vector<NodeId> found;
  if (const Node* node = find_ptr(nodes_, id))
    for (const Name* name : node->names) found.push_back(name->parent);
  if (const Name* former = find_ptr(former_names_, id)) found.push_back(former->parent);
  return found;
}

std::vector<NodeId> NodeTable::files_of(NodeId folder) const {
  const Lock lock(mutex_);
  std::vector<NodeId> found;
  for (auto child = by_name_.lower_bound({folder, {}});
       child != by_name_.end() && child->first.parent == folder; ++child)
    found.push_back(child->second);
  for (auto former = by_former_name_.lower_bound({{folder, {}}, 0});
       former != by_former_name_.end() && former->first.parent == folder; ++former)
    found.push_back(former->second);
  std::erase_if(found,
                [this](NodeId id) REQUIRES(mutex_) { return nodes_.at(id).type != S_IFREG; });
  return found;
}

bool NodeTable::recall(NodeId id, NodeId parent) {
  const Lock lock(mutex_);
  Node* node = find_ptr(nodes_, id);
  if (node == nullptr || node->lookups == 0) return false;
  if (node->type != S_IFREG) {
    const std::vector<Name>* lost = find_ptr(lost_names_, id);
    const Name* last = !node->names.empty() ? node->names.front() : lost ? &lost->back() : nullptr;
    if (last == nullptr || last->parent != parent) return false;
  }
  ++node->lookups;
  return true;
}

void NodeTable::retire(NodeId id, const Name& name, bool removed) {
  const Lock lock(mutex_);
  Node* node = find_ptr(nodes_, id);
  if (node == nullptr) return;
  forget_former_name(id);
  if (node->type != S_IFDIR) {
    if (const NodeId* present = find_ptr(by_name_, name); present && *present == id) detach(name);
  } else if (removed) {
    if (!node->names.empty()) detach(*node->names.front());
    lost_names_.erase(id);
    node->removed = true;
  }
}

void NodeTable::record_attributes(NodeId id, const Attr& attr) {
  const Lock lock(mutex_);
  Node* node = find_ptr(nodes_, id);
  if (node == nullptr) return;
  node->watched = attr.watched;
  node->attributes_kept |= attr.watched;
  node->name_kept |= attr.watched;
  node->permissions = attr.mode & ALLPERMS;
  node->pages_valid &= std::exchange(node->stamp, attr.stamp()) == attr.stamp();
}

uint32_t NodeTable::mode(NodeId id) const {
  const Lock lock(mutex_);
  const Node* node = find_ptr(nodes_, id);
  return node == nullptr ? 0 : node->type | node->permissions;
}

bool NodeTable::is_watched(NodeId node) const {
  const Lock lock(mutex_);
  const auto found = nodes_.find(node);
  return found != nodes_.end() && found->second.watched;
}

std::vector<NodeId> NodeTable::subtree(NodeId top) const {
  std::vector<NodeId> found;
  if (nodes_.contains(top)) found.push_back(top);
  for (size_t next = 0; next < found.size(); ++next) {
    const NodeId id = found[next];
    if (nodes_.at(id).type != S_IFDIR) continue;
    for (auto child = by_name_.lower_bound({id, {}});
         child != by_name_.end() && child->first.parent == id; ++child)
      found.push_back(child->second);
  }
  return found;
}

std::vector<NodeId> NodeTable::end_watches(NodeId top, std::vector<NodeId>* folders) {
  const Lock lock(mutex_);
  std::vector<NodeId> ended;
  for (const NodeId id : subtree(top)) {
    Node& node = nodes_.at(id);
    if (std::exchange(node.watched, false) || handles_.contains(id)) ended.push_back(id);
    if (node.type == S_IFDIR && folders != nullptr) folders->push_back(id);
  }
  return ended;
}

bool NodeTable::take_kept_attributes(NodeId id) {
  const Lock lock(mutex_);
  Node* node = find_ptr(nodes_, id);
  return node != nullptr && std::exchange(node->attributes_kept, false);
}

NodeTable::Kept NodeTable::take_kept(NodeId top, bool all_names) {
  const Lock lock(mutex_);
  Kept kept;
  for (const NodeId id : subtree(top)) {
    Node& node = nodes_.at(id);
    if (std::exchange(node.attributes_kept, false)) kept.attributes.push_back(id);
    if (node.type == S_IFDIR)
      kept.folders.push_back(id);
    else if ((all_names || handles_.contains(id)) && std::exchange(node.name_kept, false))
      for (const Name* name : node.names) kept.names.push_back(*name);
  }
  return kept;
}

bool NodeTable::open(NodeId id, std::shared_ptr<FileHandle> handle,
                     const std::optional<Stamp>& stamp) {
  const Lock lock(mutex_);
  Node& node = nodes_.at(id);
  handles_[id].push_back(std::move(handle));
  const bool unchanged = std::exchange(node.stamp, stamp.value_or(node.stamp)) == stamp;
  return std::exchange(node.pages_valid, stamp.has_value()) && unchanged;
}

void NodeTable::close(NodeId id, const FileHandle* handle) {
  std::shared_ptr<FileHandle> closing;  // goes after the lock, as closing calls the Tree
  const Lock lock(mutex_);
  auto& handles = handles_.at(id);
  const auto found = std::ranges::find(handles, handle, &std::shared_ptr<FileHandle>::get);
  closing = std::move(*found);
  handles.erase(found);
  if (handles.empty()) handles_.erase(id);
  collect(id);
}

void NodeTable::count_open_folder(NodeId id, int change) {
  const Lock lock(mutex_);
  if ((open_folders_[id] += change) == 0) open_folders_.erase(id);
}

void NodeTable::invalidate_pages(NodeId id) {
  const Lock lock(mutex_);
  if (Node* node = find_ptr(nodes_, id)) node->pages_valid = false;
}

bool NodeTable::is_open(NodeId id) const {
  const Lock lock(mutex_);
  return handles_.contains(id);
}

std::vector<NodeId> NodeTable::mappable_nodes() const {
  const Lock lock(mutex_);
  std::vector<NodeId> found;
  for (const auto& [id, handles] : handles_)
    if (std::ranges::any_of(handles, &FileHandle::mappable)) found.push_back(id);
  return found;
}

}  // namespace hermitfs
