#include "fs/local_changes.h"

#include <iterator>
#include <utility>

namespace hermitfs {
namespace {
// A notice about a name needs its folder's lock, which the very call that waits for it may hold.
constexpr auto kLongestWaitForNames = 1s;
}  // namespace

void LocalChanges::refresh() const {
  if (report_) report_();
}

void LocalChanges::refresh_at_root() {
  refresh();
  invalidator_.await_urgent();
}

void LocalChanges::opened(NodeId file) {
  if (nodes_.take_kept_attributes(file)) invalidator_.notify(file, false);
}

// One of the names may be gone, with its notice still on the way.
void LocalChanges::described(NodeId node) {
  if (nodes_.count_names(node) > 1) invalidator_.hurry(kLongestWaitForNames);
}

// The answer that introduces the node may still be on its way. The invalidator waits for that.
void LocalChanges::drop_attributes(NodeId node) {
  if (invalidator_.notify(node, false) != -ENOENT) return;
  invalidator_.queue({.attributes = {node}});
  invalidator_.hurry(kLongestWaitForNames);
}

void LocalChanges::drop_listings(const std::vector<NodeId>& folders) {
  for (const NodeId folder : folders)
    if (invalidator_.folders().drop_listing(folder)) invalidator_.queue({.pages = {folder}});
}

void LocalChanges::attributes_changed(const RelPath& path) {
  ++invalidator_.changes_;
  if (const auto node = nodes_.find(path); node && nodes_.take_kept_attributes(*node))
    drop_attributes(*node);
}

void LocalChanges::file_changed(const FileId& id) {
  ++invalidator_.changes_;
  for (const NodeId node : nodes_.find(id))
    if (nodes_.take_kept_attributes(node)) drop_attributes(node);
}

// Where the kernel still has a file under the name, it would answer ENOTDIR without asking.
void LocalChanges::entry_changed(const RelPath& path, bool is_passable) {
  attributes_changed(path.parent());
  if (const auto parent = nodes_.find(path.parent())) drop_listings({*parent});
  if (is_passable) invalidator_.hurry(kLongestWaitForNames);
}

// The node keeps its name in the table until the kernel forgets it, or looks the name up again.
std::optional<NodeId> LocalChanges::drop_name(const RelPath& path, const IsGone& is_gone) {
  const auto parent = path.is_root() ? std::nullopt : nodes_.find(path.parent());
  if (!parent) return std::nullopt;
  NodeTable::Name name{*parent, std::string(path.name())};
  const auto node = nodes_.child(name);
  if (!node) return std::nullopt;
  const auto details = nodes_.details(*node);
  if (!details || !is_gone(details->id, details->type)) return std::nullopt;
  invalidator_.queue({.names = {std::move(name)}});
  return node;
}

bool LocalChanges::check_name(const RelPath& path, const IsGone& is_gone) {
  const auto node = drop_name(path, is_gone);
  if (!node) return false;
  // None of these would give ESTALE: the kernel answers EISDIR by itself, an open file answers for
  // itself, and a file with another name is found there.
  if (S_ISDIR(nodes_.mode(*node)) || nodes_.is_open(*node) || nodes_.count_names(*node) > 1)
    invalidator_.hurry(kLongestWaitForNames);
  return true;
}

// Folders keep their names, since dropping one breaks getcwd() below it.
void LocalChanges::doubt(const RelPath& path, bool unwatched) {
  ++invalidator_.changes_;
  const auto top = nodes_.find(path);
  if (!top) return;
  NodeTable::Kept kept = nodes_.take_kept(*top, unwatched);
  for (const NodeId node : kept.attributes) drop_attributes(node);
  drop_listings(kept.folders);
  if (!kept.names.empty())
    invalidator_.queue({.doubted = {std::move_iterator(kept.names.begin()),
                                    std::move_iterator(kept.names.end())}});
}

void LocalChanges::discard_listing(const RelPath& folder) {
  if (const auto node = nodes_.find(folder)) invalidator_.folders().drop_listing(*node);
}

void LocalChanges::note_all_expired() { drop_listings(nodes_.take_kept(kRootNode, true).folders); }

}  // namespace hermitfs
