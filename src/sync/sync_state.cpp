#include "sync/sync_state.h"

#include <algorithm>

#include "base/text.h"
#include "policy/rules.h"

namespace hermitfs::sync {
namespace {

constexpr uint64_t kRowOverhead = 320;
constexpr int kMostCopiesTried = 8;

}  // namespace

const Row& SyncState::at(const RelPath& path) const {
  static const Row kEmpty;
  const auto found = rows_.find(path);
  return found == rows_.end() ? kEmpty : found->second;
}

std::ranges::subrange<SyncState::Rows::const_iterator> SyncState::below(
    const RelPath& folder) const {
  const auto first = rows_.upper_bound(folder);
  return {first, std::find_if(first, rows_.end(),
                              [&](const Line& line) { return !folder.contains(line.first); })};
}

void SyncState::restore(const RelPath& path, const Agreement& agreement) {
  Line& line = line_for(path);
  set_agreement(line, agreement);
  open_.insert(&line);
  observe(Role::kSandbox, path, agreement.nodes.sandbox);
}

void SyncState::observe(Role role, const RelPath& path, const Node& node) {
  if (node.absent() && !rows_.contains(path)) return;
  Line& line = line_for(path);
  Both<Node>& now = line.second.now;
  if (now[role] == node) return;
  now[role] = node;
  open_.insert(&line);
  if (now.host.kind == Kind::kEscapingLink)
    ways_out_.insert(path);
  else
    ways_out_.erase(path);

  if (!GitShape::is_marker(path.name())) return;
  std::pair name{to_lower(path.parent().str()), path.str()};
  if (now.host.absent() && now.sandbox.absent())
    git_names_.erase(name);
  else
    git_names_.insert(std::move(name));
}

void SyncState::agree(const RelPath& path, const Agreement& agreement) {
  if (at(path).agreed == agreement) return;
  Line& line = line_for(path);
  const bool adopted = line.second.agreed.foreign && !agreement.foreign;
  set_agreement(line, agreement);
  open_.insert(&line);
  unsaved_.push_back(path);
  // What is still foreign inside must now be named by itself.
  if (adopted)
    for (const Line& inner : below(path)) open_.insert(&inner);
}

SyncState::Line& SyncState::line_for(const RelPath& path) {
  const auto [line, is_new] = rows_.try_emplace(path);
  if (is_new) weight_ += weight_of(path);
  return *line;
}

void SyncState::set_agreement(Line& line, const Agreement& agreement) {
  Agreement& agreed = line.second.agreed;
  by_digest_.erase({agreed.nodes.host.digest.low, &line});
  agreed = agreement;
  if (agreed.nodes.host.is_file()) by_digest_.emplace(agreed.nodes.host.digest.low, &line);
}

void SyncState::close(const Line& line) {
  open_.erase(&line);
  if (line.second.now != Both<Node>() || line.second.agreed != Agreement()) return;
  arrivals_.erase(&line);
  weight_ -= weight_of(line.first);
  rows_.erase(rows_.find(line.first));
}

void SyncState::revert_sandbox() {
  for (auto next = rows_.begin(); next != rows_.end();) {
    const auto& [path, row] = *next;
    const Line& line = *next++;
    observe(Role::kSandbox, path, row.agreed.nodes.sandbox);
    if (row.now == Both<Node>() && row.agreed == Agreement()) close(line);
  }
}

void SyncState::forget_sandbox() {
  for (Line& line : rows_) {
    set_agreement(line, {});
    observe(Role::kSandbox, line.first, {});
    open_.insert(&line);
  }
  unsaved_.clear();
}

Summary SyncState::summarise_sandbox() const {
  Summary summary = Summary::sized_for(rows_.size());
  for (const auto& [path, row] : rows_) summary.add(path, row.now.sandbox);
  return summary;
}

void SyncState::drop_stale(const Summary& own, const Summary& actual) {
  for (const auto& [path, row] : rows_)
    if (own.differs_at(path, actual)) observe(Role::kSandbox, path, {});
}

std::optional<RelPath> SyncState::find_copy(Role role, const Node& file) const {
  auto twin = by_digest_.lower_bound({file.digest.low, nullptr});
  for (int tried = 0; tried < kMostCopiesTried; ++tried, ++twin) {
    if (twin == by_digest_.end() || twin->first != file.digest.low) break;
    const auto& [path, row] = *twin->second;
    if (row.now[role].same_content(file)) return path;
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

std::optional<RelPath> SyncState::way_out_of(const RelPath& path) const {
  const auto first = ways_out_.lower_bound(path);
  if (first == ways_out_.end() || !path.contains(*first)) return std::nullopt;
  return *first;
}

uint64_t SyncState::weight_of(const RelPath& path) { return kRowOverhead + path.str().size(); }

}  // namespace hermitfs::sync
