#include "overlay/sandbox_names.h"

#include <algorithm>
#include <utility>

#include "base/maps.h"
#include "sync/sqlite_file.h"

namespace hermitfs::overlay {
namespace {

// 0 for what is never shown: a database's side file would not fit the host's copy of it, and the
// rest is only delayed.
uint32_t shown_type(const sync::Node& node) {
  using enum sync::Kind;
  if (node.is_syncable()) return node.file_mode() & S_IFMT;
  if (node.kind == kLeftOut) return (node.mode & S_IFMT) != 0 ? node.mode & S_IFMT : S_IFREG;
  if (node.kind == kEscapingLink) return S_IFLNK;
  if (node.kind == kSpecial) return S_IFIFO;
  return node.kind == kTooLarge ? S_IFREG : 0;
}

std::optional<SandboxNames::Name> name_of_row(const Rules& rules, const sync::Row& row, bool held) {
  using enum SandboxNames::Cause;
  const auto& [path, state] = row;
  const sync::Node& node = state.now.sandbox;
  const auto database = node.kind == sync::Kind::kSideFile ? sync::database_of(path) : std::nullopt;
  const bool has_ignored_database =
      database && !rules.judge(*database, Rules::type_of(S_IFREG)).comes_down();
  const uint32_t type = has_ignored_database ? S_IFREG : shown_type(node);
  if (type == 0) return std::nullopt;
  if (!rules.judge(path, Rules::type_of(type)).comes_down()) {
    if (!rules.judge(path.parent(), Rules::EntryType::kFolder).comes_down()) return std::nullopt;
    return SandboxNames::Name{type, kRules};
  }
  if (node.kind == sync::Kind::kLeftOut && type == S_IFDIR &&
      node.error == static_cast<uint8_t>(Reason::kDependencies))
    return SandboxNames::Name{type, kContent};
  // The host has removed the folder, and it stays in the sandbox for the files of its own in it.
  const bool is_kept =
      node.is_folder() && state.base.nodes.sandbox.is_folder() && state.base.nodes.host.absent();
  if (node.is_unsyncable() ||
      (state.now.host.absent() && (held || is_kept || state.base.left_alone)))
    return SandboxNames::Name{type, kEntry};
  return std::nullopt;
}

}  // namespace

template <class Work>
void SandboxNames::change(const Work& work) {
  Lock lock(mutex_);
  work();
  const std::vector<RelPath> changed = std::exchange(changed_, {});
  lock.unlock();
  if (on_changed_) std::ranges::for_each(changed, std::cref(on_changed_));
}

bool SandboxNames::hear(const Rules& rules, const sync::Row& row, bool held) {
  const RelPath& path = row.first;
  const sync::Node& host = row.second.now.host;
  const sync::Node& sandbox = row.second.now.sandbox;
  std::optional<Name> name = name_of_row(rules, row, held);
  bool is_first = false;
  change([&]() REQUIRES(mutex_) {
    const size_t folders = folders_.size();
    const Name* old = recorded(path);
    // A link is held only once sync has tried to bring it, and each `sync` tries again.
    if (!name && old != nullptr && old->type == S_IFLNK && sandbox.is_symlink() && host.absent())
      name = Name{S_IFLNK, Cause::kEntry, true, old->removed};
    // Sync has only just made the folder, and has yet to hear of the marker that the mount put in
    // it.
    if (!name && old != nullptr && old->cause == Cause::kContent && !old->heard &&
        (sandbox.is_folder() || row.second.base.nodes.sandbox.absent()))
      name = *old;
    set(path, name);
    is_first = folders_.size() > folders;
    mark_dropped(path,
                 sandbox.absent() && host.is_folder() && row.second.base.nodes.host.is_folder());
    if (!GitShape::is_marker(path.name())) return;
    const bool was_git = has_git_shape(path.parent());
    std::set<std::string>& markers = git_markers_[path.parent()];
    markers.emplace(path.name());
    if (host.absent() && sandbox.absent()) markers.erase(std::string(path.name()));
    if (markers.empty()) git_markers_.erase(path.parent());
    if (has_git_shape(path.parent()) != was_git) changed_.push_back(path.parent());
  });
  return is_first;
}

const SandboxNames::Name* SandboxNames::recorded(const RelPath& path) const {
  const Names* names = find_ptr(folders_, path.parent());
  return names != nullptr ? find_ptr(*names, path.name()) : nullptr;
}

void SandboxNames::set(const RelPath& path, const std::optional<Name>& name) {
  if (const Name* old = recorded(path); old != nullptr ? *old == name : !name) return;
  changed_.push_back(path);
  if (name && name->type == S_IFDIR && !name->removed)
    exceptions_[path] = name->cause;
  else
    exceptions_.erase(path);
  if (name) {
    folders_[path.parent()][std::string(path.name())] = *name;
  } else if (const auto folder = folders_.find(path.parent()); folder != folders_.end()) {
    folder->second.erase(std::string(path.name()));
    if (folder->second.empty()) folders_.erase(folder);
  }
}

void SandboxNames::made(const RelPath& path, uint32_t mode, Cause cause) {
  change([&]() REQUIRES(mutex_) {
    const Name* old = recorded(path);
    set(path, Name{mode & S_IFMT, cause, cause != Cause::kContent && old != nullptr && old->heard});
  });
}

// Sync says nothing if a command makes the name again at once, so one that it knows is only marked.
void SandboxNames::removed(const RelPath& path) {
  change([&]() REQUIRES(mutex_) {
    if (const Name* old = recorded(path))
      set(path, old->heard ? std::optional(Name{old->type, old->cause, true, true}) : std::nullopt);
  });
}

void SandboxNames::moved_folder(const RelPath& from, const RelPath& to) {
  change([&]() REQUIRES(mutex_) {
    std::vector<std::pair<RelPath, Name>> moving;
    for (auto at = folders_.lower_bound(from); at != folders_.end() && from.contains(at->first);
         ++at)
      for (const auto& [name, known] : at->second)
        if (auto path = at->first.child(name)) moving.emplace_back(std::move(*path), known);
    for (const auto& [path, name] : moving) {
      set(path, std::nullopt);
      if (const auto moved = path.moved(from, to); moved && !name.removed)
        set(*moved, Name{name.type, name.cause, false});
    }
  });
}

std::optional<SandboxNames::Name> SandboxNames::find(const RelPath& path) const {
  const Lock lock(mutex_);
  const Name* name = recorded(path);
  return name != nullptr && !name->removed ? std::optional(*name) : std::nullopt;
}

std::optional<SandboxNames::Names> SandboxNames::names_in(const RelPath& folder) const {
  const Lock lock(mutex_);
  const Names* names = find_ptr(folders_, folder);
  return names != nullptr ? std::optional(*names) : std::nullopt;
}

bool SandboxNames::has_any_within(const RelPath& folder) const {
  const Lock lock(mutex_);
  const auto first = folders_.lower_bound(folder);
  return first != folders_.end() && folder.contains(first->first);
}

std::vector<RelPath> SandboxNames::folders(size_t limit) const {
  std::vector<RelPath> found;
  {
    const Lock lock(mutex_);
    for (const auto& [folder, names] : folders_) found.push_back(folder);
  }
  std::ranges::stable_sort(found, {}, &RelPath::depth);
  found.resize(std::min(found.size(), limit));
  return found;
}

std::vector<std::pair<RelPath, SandboxNames::Cause>> SandboxNames::exceptions_along(
    const RelPath& path) const {
  const Lock lock(mutex_);
  std::vector<std::pair<RelPath, Cause>> found;
  if (exceptions_.empty()) return found;
  for (RelPath at = path; !at.is_root(); at = at.parent())
    if (const Cause* cause = find_ptr(exceptions_, at)) found.emplace_back(at, *cause);
  return found;
}

bool SandboxNames::is_git_folder(const RelPath& folder) const {
  const Lock lock(mutex_);
  return has_git_shape(folder);
}

bool SandboxNames::has_git_shape(const RelPath& folder) const {
  GitShape shape;
  if (const auto* markers = find_ptr(git_markers_, folder))
    for (const std::string& name : *markers) shape.add_name(name);
  return shape.is_git();
}

bool SandboxNames::is_dropped(const RelPath& folder) const {
  const Lock lock(mutex_);
  return dropped_.contains(folder);
}

void SandboxNames::set_dropped(const RelPath& folder, bool dropped) {
  change([&]() REQUIRES(mutex_) { mark_dropped(folder, dropped); });
}

void SandboxNames::mark_dropped(const RelPath& folder, bool dropped) {
  if (dropped ? dropped_.insert(folder).second : dropped_.erase(folder) > 0)
    changed_.push_back(folder);
}

}  // namespace hermitfs::overlay
