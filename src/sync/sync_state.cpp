#include "sync/sync_state.h"

#include <algorithm>

#include "base/text.h"
#include "policy/rules.h"

namespace hermitfs::sync {
namespace {

constexpr uint64_t kRowOverhead = 320;
constexpr int kMaxCopiesTried = 8;

}  // namespace

const PathState& SyncState::at(const RelPath& path) const {
  static const PathState kEmpty;
  const auto found = rows_.find(path);
  return found == rows_.end() ? kEmpty : found->second;
}

std::ranges::subrange<SyncState::Table::const_iterator> SyncState::below(
    const RelPath& folder) const {
  const auto first = rows_.upper_bound(folder);
  return {first, std::find_if(first, rows_.end(),
                              [&](const Row& row) { return !folder.contains(row.first); })};
}

void SyncState::restore(const RelPath& path, const BaselineEntry& entry) {
  Row& row = row_for(path);
  assign_base(row, entry);
  dirty_.insert(&row);
  observe(Role::kSandbox, path, entry.nodes.sandbox);
}

void SyncState::observe(Role role, const RelPath& path, const Node& node) {
  if (node.absent() && !rows_.contains(path)) return;
  Row& row = row_for(path);
  Both<Node>& now = row.second.now;
  if (now[role] == node) return;
  now[role] = node;
  dirty_.insert(dirty_.end(), &row);  // reports come in order
  if (now.host.kind == Kind::kEscapingLink)
    escaping_links_.insert(path);
  else
    escaping_links_.erase(path);

  if (!GitShape::is_marker(path.name())) return;
  std::pair name{to_lower(path.parent().str()), path.str()};
  if (now.host.absent() && now.sandbox.absent())
    git_names_.erase(name);
  else
    git_names_.insert(std::move(name));
}

void SyncState::set_base(const RelPath& path, const BaselineEntry& entry) {
  if (at(path).base == entry) return;
  Row& row = row_for(path);
  const bool adopted = row.second.base.left_alone && !entry.left_alone;
  assign_base(row, entry);
  dirty_.insert(&row);
  unsaved_.push_back(path);
  // A left-alone folder stood for all below it. What stays left alone must now be listed by itself.
  if (adopted)
    for (const Row& inner : below(path)) dirty_.insert(&inner);
}

Row& SyncState::row_for(const RelPath& path) {
  const auto [row, is_new] = rows_.try_emplace(path);
  if (is_new) memory_ += memory_of(path);
  return *row;
}

void SyncState::assign_base(Row& row, const BaselineEntry& entry) {
  BaselineEntry& base = row.second.base;
  by_digest_.erase({base.nodes.host.digest.low, &row});
  base = entry;
  if (base.nodes.host.is_file()) by_digest_.emplace(base.nodes.host.digest.low, &row);
}

void SyncState::mark_clean(const Row& row) {
  dirty_.erase(&row);
  if (row.second.now != Both<Node>() || row.second.base != BaselineEntry()) return;
  arrivals_.erase(&row);
  memory_ -= memory_of(row.first);
  rows_.erase(rows_.find(row.first));
}

void SyncState::revert_sandbox() {
  for (auto next = rows_.begin(); next != rows_.end();) {
    const auto& [path, state] = *next;
    const Row& row = *next++;
    observe(Role::kSandbox, path, state.base.nodes.sandbox);
    if (state.now == Both<Node>() && state.base == BaselineEntry()) mark_clean(row);
  }
}

void SyncState::forget_sandbox() {
  for (Row& row : rows_) {
    assign_base(row, {});
    observe(Role::kSandbox, row.first, {});
    dirty_.insert(&row);
  }
  unsaved_.clear();
}

BucketSums SyncState::sum_sandbox() const {
  BucketSums summary = BucketSums::sized_for(rows_.size());
  for (const auto& [path, state] : rows_) summary.add(path, state.now.sandbox);
  return summary;
}

void SyncState::drop_stale(const BucketSums& own, const BucketSums& actual) {
  for (const auto& [path, state] : rows_)
    if (own.differs_at(path, actual)) observe(Role::kSandbox, path, {});
}

std::optional<RelPath> SyncState::find_copy(Role role, const Node& file) const {
  auto copy = by_digest_.lower_bound({file.digest.low, nullptr});
  for (int tried = 0; tried < kMaxCopiesTried; ++tried, ++copy) {
    if (copy == by_digest_.end() || copy->first != file.digest.low) break;
    const auto& [path, state] = *copy->second;
    if (state.now[role].same_content(file)) return path;
  }
  return std::nullopt;
}

bool SyncState::is_git_folder(const RelPath& folder) const {
  if (git_names_.empty()) return false;
  const std::string key = to_lower(folder.str());
  GitShape shape;
  for (auto name = git_names_.lower_bound({key, ""}); name != git_names_.end(); ++name) {
    if (name->first != key || shape.is_git()) break;
    shape.add_name(std::string_view(name->second).substr(name->second.rfind('/') + 1));
  }
  return shape.is_git();
}

std::optional<RelPath> SyncState::find_escaping_link(const RelPath& path) const {
  const auto first = escaping_links_.lower_bound(path);
  if (first == escaping_links_.end() || !path.contains(*first)) return std::nullopt;
  return *first;
}

uint64_t SyncState::memory_of(const RelPath& path) { return kRowOverhead + path.str().size(); }

}  // namespace hermitfs::sync
