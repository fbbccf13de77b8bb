#include "sync/reconcile.h"

#include <algorithm>
#include <set>
#include <unordered_set>

namespace hermitfs::sync {
namespace {

using Line = SyncState::Line;

// Where either side has what is not carried. The baseline is kept for as long as something may yet
// be merged against it.
Action decide_uncarried(const Both<Node>& now) {
  const auto matters = [](const Node& node) { return node.carried() || node.is_obscured(); };
  return matters(now.host) || matters(now.sandbox) ? Action::kWait : Action::kAgree;
}

Change change_for(Role to, const Line& line) {
  const auto& [path, row] = line;
  const Node& source = row.now[opposite(to)];
  const Node& earlier = row.agreed.nodes[opposite(to)];
  return {.to = to,
          .path = path,
          .expected = row.now[to],
          .source = source,
          .keeps_mode = source.kind == earlier.kind && source.mode == earlier.mode &&
                        source.kind == row.now[to].kind};
}

class Planner {
 public:
  Planner(const SyncState& sync_state, const Policy& policy)
      : sync_state_(sync_state), policy_(policy) {}

  Plan run() {
    for (const Line* line : sync_state_.open()) {
      plan_.partial = plan_.additions.host.size() + plan_.additions.sandbox.size() >= policy_.limit;
      if (plan_.partial) return std::move(plan_);
      consider(*line);
    }
    for (const auto& [to, line] : std::views::reverse(leaving_)) {
      plan_.partial = to == Role::kSandbox && plan_.sandbox_removals.size() >= policy_.limit;
      if (plan_.partial) break;
      confirm_removal(to, *line);
    }
    return std::move(plan_);
  }

 private:
  // What the folders above a path mean for it.
  struct Ancestry {
    bool frozen = false;
    bool failed = false;  // one of them could not be made
    bool foreign = false;
    std::vector<const Line*> lines;  // from the top down; null for one that is unknown
  };

  Action action_for(const Row& row) const {
    return policy_.one_way ? decide_one_way(row) : decide(row);
  }

  const Ancestry& ancestry_of(const RelPath& path) {
    RelPath folder = path.parent();
    if (folder == ancestry_folder_) return ancestry_;
    ancestry_folder_ = folder;
    ancestry_ = {};
    for (; !folder.is_root(); folder = folder.parent()) {
      const auto found = sync_state_.rows().find(folder);
      const Line* line = found == sync_state_.rows().end() ? nullptr : &*found;
      ancestry_.lines.insert(ancestry_.lines.begin(), line);
      if (line == nullptr) continue;
      const Row& row = line->second;
      ancestry_.frozen |= action_for(row) == Action::kWait || refused_.contains(line);
      ancestry_.failed |= refused_.contains(line) && has_failed(line->first);
      ancestry_.foreign |= row.agreed.foreign && row.now.host.absent();
    }
    return ancestry_;
  }

  void consider(const Line& line) {
    const Row& row = line.second;
    const Ancestry& ancestry = ancestry_of(line.first);
    if ((ancestry.foreign || row.agreed.foreign) && row.now.host.absent())
      return (row.now.sandbox.absent() ? plan_.agreed : plan_.foreign).push_back(&line);
    if (ancestry.frozen && row.now != Both<Node>()) return note_stranded(row, ancestry.failed);
    switch (action_for(row)) {
      case Action::kAgree:
        return plan_.agreed.push_back(&line);
      case Action::kPush:
        return propose(Role::kSandbox, line, ancestry);
      case Action::kPull:
        return propose(Role::kHost, line, ancestry);
      case Action::kConflict:
        return plan_.conflicts.push_back(&line);
      case Action::kWait:
        return plan_.waiting.push_back(&line);
    }
  }

  void propose(Role to, const Line& line, const Ancestry& ancestry) {
    const Node& source = line.second.now[opposite(to)];
    const bool removes = source.absent() ||
                         (line.second.now[to].is_folder() && !source.is_folder()) ||
                         (to == Role::kHost && is_guarded(line.second, policy_.one_way) &&
                          loses_content(line.second));
    if (to == Role::kHost && !policy_.changes_host) {
      ++plan_.put_off;
      return;
    }
    const Change change = change_for(to, line);
    if (!removes && !can_hold(to, ancestry)) return;
    if (!permits(change, line)) return;
    if (removes) return leaving_.push_back({to, &line});
    // An edit beats the deletion of the folders above it, too.
    for (const Line* folder : ancestry.lines) {
      if (!folder->second.now[to].absent() || made_.contains(folder)) continue;
      const Change revival = change_for(to, *folder);
      if (!permits(revival, *folder)) return;
      add(revival, *folder);
    }
    add(change, line);
  }

  // False while a folder above is in dispute.
  bool can_hold(Role to, const Ancestry& ancestry) const {
    return std::ranges::all_of(ancestry.lines, [&](const Line* line) {
      if (line == nullptr || !line->second.now[opposite(to)].is_folder()) return false;
      const Node& there = line->second.now[to];
      return there.is_folder() || there.absent() || made_.contains(line);
    });
  }

  bool permits(const Change& change, const Line& line) {
    std::optional<Problem> objection = policy_.objection ? policy_.objection(change) : std::nullopt;
    if (!objection) return true;
    plan_.objections.try_emplace(change.path, std::move(*objection));
    if (change.source.is_folder() && !change.expected.is_folder()) refused_.insert(&line);
    if (change.to == Role::kHost) note_stranded(line.second, has_failed(change.path));
    return false;
  }

  bool has_failed(const RelPath& path) const {
    return plan_.objections.at(path).topic == Problem::Topic::kFailed;
  }

  void note_stranded(const Row& row, bool failed) {
    if (failed && row.now.host.absent() && row.now.sandbox.size > 0)
      stranded_.insert(row.now.sandbox.digest);
  }

  void add(const Change& change, const Line& line) {
    plan_.additions[change.to].push_back(change);
    if (change.source.is_folder()) made_.insert(&line);
  }

  // A folder can go only if all that it holds goes first.
  void confirm_removal(Role to, const Line& line) {
    if (made_.contains(&line)) return;
    if (to == Role::kHost && stranded_.contains(line.second.now.host.digest)) return;
    bool emptied = true;
    bool settled = true;  // what stays is not waiting for anything
    if (line.second.now[to].is_folder()) {
      for (const Line& inner : sync_state_.below(line.first)) {
        // A database takes its side files with it.
        const Node& node = inner.second.now[to];
        if (node.absent() || node.kind == Kind::kSideFile || going_.contains(&inner)) continue;
        emptied = false;
        settled &= action_for(inner.second) == Action::kAgree || kept_.contains(&inner);
      }
    }
    if (emptied) {
      going_.insert(&line);
      if (to == Role::kHost)
        plan_.host_removals.push_back(&line);
      else
        plan_.sandbox_removals.push_back(change_for(to, line));
    } else if (!line.second.now[opposite(to)].absent()) {
      plan_.conflicts.push_back(&line);
    } else if (settled) {
      kept_.insert(&line);
      plan_.kept.push_back(&line);
    }
  }

  const SyncState& sync_state_;
  const Policy& policy_;
  Plan plan_;
  RelPath ancestry_folder_;  // siblings come in a row, so the last answer is kept
  Ancestry ancestry_;
  std::vector<std::pair<Role, const Line*>> leaving_;
  std::unordered_set<const Line*> made_;     // folders
  std::unordered_set<const Line*> refused_;  // folders that will not be made
  // The contents of new files that the host could not store. One that was renamed keeps its old
  // name.
  std::set<Digest> stranded_;
  std::unordered_set<const Line*> going_;
  std::unordered_set<const Line*> kept_;
};

}  // namespace

Action decide(const Row& row) {
  const auto& [host, sandbox] = row.now;
  const bool foreign = row.agreed.foreign;
  if (foreign && host.absent()) return Action::kAgree;
  if (host.stays() || sandbox.stays()) return decide_uncarried(row.now);
  if (host == sandbox) return Action::kAgree;
  if (!foreign && !row.changed(Role::kSandbox))
    return row.changed(Role::kHost) ? Action::kPush : Action::kAgree;
  if (!row.changed(Role::kHost)) return Action::kPull;

  // An edit beats a deletion, which is cheap to repeat, and new content beats a new mode or time.
  if (host.absent()) return Action::kPull;
  if (sandbox.absent() || host.same_content(sandbox)) return Action::kPush;
  if (!foreign && !row.content_changed(Role::kSandbox)) return Action::kPush;
  if (!row.content_changed(Role::kHost)) return Action::kPull;
  // It beats an emptied file too, which is what a power cut makes of a new one.
  if (foreign || !host.is_file() || !sandbox.is_file()) return Action::kConflict;
  return host.size == 0 ? Action::kPull : sandbox.size == 0 ? Action::kPush : Action::kConflict;
}

bool is_guarded(const Row& row, bool one_way) {
  return row.agreed.nodes.host.carried() && row.agreed.supplied != one_way;
}

bool loses_content(const Row& row) {
  const auto& [host, sandbox] = row.now;
  return host.has_content() && (sandbox.kind != host.kind || (sandbox.size == 0 && host.size > 0));
}

Action decide_one_way(const Row& row) {
  const auto& [host, sandbox] = row.now;
  const bool came_down =
      host.carried() && !row.agreed.supplied && !row.content_changed(Role::kHost);
  if (sandbox.absent()) return came_down ? Action::kPull : Action::kAgree;
  if (host.stays() || sandbox.stays()) return decide_uncarried(row.now);
  if (host.absent()) return Action::kPull;
  if (!row.changed(Role::kSandbox) || host == sandbox) return Action::kAgree;
  if (came_down) return Action::kPull;
  const bool nothing_new = host.same_content(sandbox) || !row.content_changed(Role::kSandbox);
  return nothing_new ? Action::kAgree : Action::kConflict;
}

Plan reconcile(const SyncState& sync_state, const Policy& policy) {
  return Planner(sync_state, policy).run();
}

SyncState::Lines unguarded_deletions(const SyncState::Lines& removals) {
  SyncState::Lines deletions;
  std::unordered_set<RelPath> staying_folders;
  for (const Line* line : removals) {
    const auto& [path, row] = *line;
    if (row.now.sandbox.absent() && !row.agreed.supplied && !staying_folders.contains(path))
      deletions.push_back(line);
    else
      staying_folders.insert(path.parent());
  }
  return deletions;
}

std::vector<Change> removals_from_host(std::span<const Line* const> lines, bool one_way) {
  std::vector<Change> changes;
  for (const Line* line : lines)
    if ((one_way ? decide_one_way : decide)(line->second) == Action::kPull)
      changes.push_back(change_for(Role::kHost, *line));
  return changes;
}

}  // namespace hermitfs::sync
