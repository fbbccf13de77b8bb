#include "sync/reconcile.h"

#include <algorithm>
#include <set>
#include <unordered_set>

namespace hermitfs::sync {
namespace {

// For a path that is not syncable on one side. Its baseline is kept while a merge may yet need it.
Action decide_unsyncable(const Both<Node>& now) {
  const auto matters = [](const Node& node) { return node.is_syncable() || node.is_unavailable(); };
  return matters(now.host) || matters(now.sandbox) ? Action::kWait : Action::kNoChange;
}

Change change_for(Role to, const Row& row) {
  const auto& [path, state] = row;
  const Node& source = state.now[opposite(to)];
  const Node& earlier = state.base.nodes[opposite(to)];
  return {.to = to,
          .path = path,
          .expected = state.now[to],
          .source = source,
          .keeps_mode = source.kind == earlier.kind && source.mode == earlier.mode &&
                        source.kind == state.now[to].kind};
}

class Planner {
 public:
  Planner(const SyncState& sync_state, const PlanOptions& options)
      : sync_state_(sync_state), options_(options) {}

  Plan run() {
    for (const Row* row : sync_state_.dirty()) {
      plan_.partial =
          plan_.additions.host.size() + plan_.additions.sandbox.size() >= options_.limit;
      if (plan_.partial) return std::move(plan_);
      consider(*row);
    }
    for (const auto& [to, row] : std::views::reverse(removals_)) {
      plan_.partial = to == Role::kSandbox && plan_.sandbox_removals.size() >= options_.limit;
      if (plan_.partial) break;
      confirm_removal(to, *row);
    }
    return std::move(plan_);
  }

 private:
  // What the folders above a path mean for it.
  struct Parents {
    bool blocked = false;  // one of them is waiting, or will not be made
    bool failed = false;   // one of them could not be made
    bool left_alone = false;
    std::vector<const Row*> rows;  // from the top down; null for one that is unknown
  };

  const Parents& parents_of(const RelPath& path) {
    RelPath folder = path.parent();
    if (folder == parents_folder_) return parents_;
    parents_folder_ = folder;
    parents_ = {};
    for (; !folder.is_root(); folder = folder.parent()) {
      const auto found = sync_state_.rows().find(folder);
      const Row* row = found == sync_state_.rows().end() ? nullptr : &*found;
      parents_.rows.insert(parents_.rows.begin(), row);
      if (row == nullptr) continue;
      const PathState& state = row->second;
      parents_.blocked |= decide(state) == Action::kWait || refused_.contains(row);
      parents_.failed |= refused_.contains(row) && has_failed(row->first);
      parents_.left_alone |= state.base.left_alone && state.now.host.absent();
    }
    return parents_;
  }

  void consider(const Row& row) {
    const PathState& state = row.second;
    const Parents& parents = parents_of(row.first);
    if ((parents.left_alone || state.base.left_alone) && state.now.host.absent())
      return (state.now.sandbox.absent() ? plan_.no_change : plan_.left_alone).push_back(&row);
    if (parents.blocked && state.now != Both<Node>()) return note_unstored(state, parents.failed);
    switch (decide(state)) {
      case Action::kNoChange:
        return plan_.no_change.push_back(&row);
      case Action::kPush:
        return propose(Role::kSandbox, row, parents);
      case Action::kPull:
        return propose(Role::kHost, row, parents);
      case Action::kConflict:
        return plan_.conflicts.push_back(&row);
      case Action::kWait:
        return plan_.waiting.push_back(&row);
    }
  }

  void propose(Role to, const Row& row, const Parents& parents) {
    const Node& source = row.second.now[opposite(to)];
    const bool removes = source.absent() ||
                         (row.second.now[to].is_folder() && !source.is_folder()) ||
                         (to == Role::kHost && is_guarded(row.second) && loses_content(row.second));
    if (to == Role::kHost && !options_.changes_host) {
      ++plan_.deferred;
      return;
    }
    const Change change = change_for(to, row);
    if (!removes && !has_place(to, parents)) return;
    if (!passes_veto(change, row)) return;
    if (removes) return removals_.push_back({to, &row});
    // An edit beats the deletion of the folders above it, too.
    for (const Row* folder : parents.rows) {
      if (!folder->second.now[to].absent() || created_.contains(folder)) continue;
      const Change recreation = change_for(to, *folder);
      if (!passes_veto(recreation, *folder)) return;
      add(recreation, *folder);
    }
    add(change, row);
  }

  // False while a folder above is missing on the sender, or is something else on the receiver.
  bool has_place(Role to, const Parents& parents) const {
    return std::ranges::all_of(parents.rows, [&](const Row* row) {
      if (row == nullptr || !row->second.now[opposite(to)].is_folder()) return false;
      const Node& there = row->second.now[to];
      return there.is_folder() || there.absent() || created_.contains(row);
    });
  }

  bool passes_veto(const Change& change, const Row& row) {
    std::optional<Problem> veto = options_.veto ? options_.veto(change) : std::nullopt;
    if (!veto) return true;
    plan_.vetoes.try_emplace(change.path, std::move(*veto));
    if (change.source.is_folder() && !change.expected.is_folder()) refused_.insert(&row);
    if (change.to == Role::kHost) note_unstored(row.second, has_failed(change.path));
    return false;
  }

  bool has_failed(const RelPath& path) const {
    return plan_.vetoes.at(path).topic == Problem::Topic::kFailed;
  }

  void note_unstored(const PathState& state, bool failed) {
    if (failed && state.now.host.absent() && state.now.sandbox.size > 0)
      unstored_.insert(state.now.sandbox.digest);
  }

  void add(const Change& change, const Row& row) {
    plan_.additions[change.to].push_back(change);
    if (change.source.is_folder()) created_.insert(&row);
  }

  // A folder can go only if all that it holds goes first.
  void confirm_removal(Role to, const Row& row) {
    if (created_.contains(&row)) return;
    if (to == Role::kHost && unstored_.contains(row.second.now.host.digest)) return;
    bool emptied = true;
    bool is_final = true;  // what stays is not waiting for anything
    if (row.second.now[to].is_folder()) {
      for (const Row& inner : sync_state_.below(row.first)) {
        // A database takes its side files with it.
        const Node& node = inner.second.now[to];
        if (node.absent() || node.kind == Kind::kSideFile || removed_.contains(&inner)) continue;
        emptied = false;
        is_final &= decide(inner.second) == Action::kNoChange || kept_folders_.contains(&inner);
      }
    }
    if (emptied) {
      removed_.insert(&row);
      if (to == Role::kHost)
        plan_.host_removals.push_back(&row);
      else
        plan_.sandbox_removals.push_back(change_for(to, row));
    } else if (!row.second.now[opposite(to)].absent()) {
      plan_.conflicts.push_back(&row);
    } else if (is_final) {
      kept_folders_.insert(&row);
      plan_.kept_folders.push_back(&row);
    }
  }

  const SyncState& sync_state_;
  const PlanOptions& options_;
  Plan plan_;
  RelPath parents_folder_;  // siblings come in a row, so the last answer is kept
  Parents parents_;
  std::vector<std::pair<Role, const Row*>> removals_;
  std::unordered_set<const Row*> created_;  // folders
  std::unordered_set<const Row*> refused_;  // folders that will not be made
  // The digests of new files that the host could not store. If one is a rename, its old name stays.
  std::set<Digest> unstored_;
  std::unordered_set<const Row*> removed_;
  std::unordered_set<const Row*> kept_folders_;
};

}  // namespace

Action decide(const PathState& state) {
  const auto& [host, sandbox] = state.now;
  const bool left_alone = state.base.left_alone;
  if (left_alone && host.absent()) return Action::kNoChange;
  if (host.is_unsyncable() || sandbox.is_unsyncable()) return decide_unsyncable(state.now);
  if (host == sandbox) return Action::kNoChange;
  if (!left_alone && !state.changed(Role::kSandbox))
    return state.changed(Role::kHost) ? Action::kPush : Action::kNoChange;
  if (!state.changed(Role::kHost)) return Action::kPull;

  // An edit beats a deletion, which is cheap to repeat, and new content beats a new mode or time.
  if (host.absent()) return Action::kPull;
  if (sandbox.absent() || host.same_content(sandbox)) return Action::kPush;
  if (!left_alone && !state.content_changed(Role::kSandbox)) return Action::kPush;
  if (!state.content_changed(Role::kHost)) return Action::kPull;
  // It beats an emptied file too, which is what a power cut makes of a new one.
  if (left_alone || !host.is_file() || !sandbox.is_file()) return Action::kConflict;
  return host.size == 0 ? Action::kPull : sandbox.size == 0 ? Action::kPush : Action::kConflict;
}

bool is_guarded(const PathState& state) {
  return state.base.nodes.host.is_syncable() && state.base.supplied;
}

bool loses_content(const PathState& state) {
  const auto& [host, sandbox] = state.now;
  return host.has_content() && (sandbox.kind != host.kind || (sandbox.size == 0 && host.size > 0));
}

Plan reconcile(const SyncState& sync_state, const PlanOptions& options) {
  return Planner(sync_state, options).run();
}

Rows unguarded_deletions(const Rows& removals) {
  Rows deletions;
  std::unordered_set<RelPath> staying_folders;
  for (const Row* row : removals) {
    const auto& [path, state] = *row;
    if (state.now.sandbox.absent() && !state.base.supplied && !staying_folders.contains(path))
      deletions.push_back(row);
    else
      staying_folders.insert(path.parent());
  }
  return deletions;
}

std::vector<Change> removals_from_host(std::span<const Row* const> rows) {
  std::vector<Change> changes;
  for (const Row* row : rows)
    if (decide(row->second) == Action::kPull) changes.push_back(change_for(Role::kHost, *row));
  return changes;
}

}  // namespace hermitfs::sync
