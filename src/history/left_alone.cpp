#include "history/left_alone.h"

#include <algorithm>
#include <vector>

#include "sync/side.h"

namespace hermitfs::history {
namespace {

constexpr uint64_t kLeftAloneBudget = 16 << 20;

struct LeftAloneRecord {
  std::vector<RelPath> tops;
  HERMITFS_FIELDS(tops)
};

bool is_left_alone(const sync::PathState& state) {
  return state.base.left_alone && state.now.host.absent() && !state.now.sandbox.absent();
}

}  // namespace

Result<PathSet> LeftAlone::load(History& history) {
  const LeftAloneRecord record = TRY(history.annex<LeftAloneRecord>(History::Annex::kLeftAlone));
  return PathSet(record.tops.begin(), record.tops.end());
}

Status LeftAlone::hand_over(History& history, Place place) {
  Paths& paths = history.paths();
  const PathSet tops = TRY(load(history));
  for (const RelPath& top : tops)
    TRY(paths.for_each(top, [&](const RelPath& path, const PathRecord&) -> Result<bool> {
      TRY(paths.set_base(place, path, {}));
      return true;
    }));
  return history.set_annex(History::Annex::kLeftAlone, LeftAloneRecord());
}

// A new one appears only in place of another, so the whole tree is seldom looked at.
Status LeftAlone::follow(const sync::SyncState& sync_state) {
  const auto still_is = [&](const RelPath& top) { return is_left_alone(sync_state.at(top)); };
  if (is_stored_ && std::ranges::all_of(tops_, still_is)) return {};
  tops_.clear();
  for (const auto& [path, state] : sync_state.rows())
    if (is_left_alone(state) && !contains(path)) tops_.insert(path);
  Status stored =
      history_.set_annex(History::Annex::kLeftAlone, LeftAloneRecord{{tops_.begin(), tops_.end()}});
  is_stored_ = static_cast<bool>(stored);
  return stored;
}

Nodes LeftAlone::small_files(const sync::SyncState& sync_state) const {
  Nodes files;
  uint64_t room = kLeftAloneBudget;
  const auto add = [&](const RelPath& path, const Node& node) {
    if (!has_bytes(node) || node.size > std::min(room, sync::kMaxStashedFile)) return;
    room -= node.size;
    files.emplace(path, node);
  };
  for (const RelPath& top : tops_) {
    add(top, sync_state.at(top).now.sandbox);
    for (const auto& [path, state] : sync_state.below(top)) add(path, state.now.sandbox);
  }
  return files;
}

}  // namespace hermitfs::history
