#include "history/pull.h"

#include <fmt/format.h>

#include "base/text.h"
#include "history/merge.h"
#include "sync/plan_recorder.h"
#include "tree/tree_walk.h"

namespace hermitfs::history {
namespace {

using sync::Role;

Error no_such_path(const RelPath& path, const char* place) {
  return {ENOENT, fmt::format("there is no {} in the {}", printable(path.str()), place)};
}

// What a pull has to merge.
class PullSelection {
 public:
  PullSelection(Operation& operation, const Destination& destination, const PullOptions& options)
      : operation_(operation), destination_(destination), options_(options) {}

  Result<Incomings> gather() {
    if (options_.at) {
      const int64_t last_entry = TRY(operation_.history.last_entry_of(*options_.at));
      earlier_ = TRY(operation_.history.steps().versions_at(last_entry));
      TRY(find_later_changes(last_entry));
    }
    const Nodes pending = TRY(paths_.pending(destination_.place.id));
    for (const auto& [path, base] : pending) TRY(consider(path, TRY(paths_.at(path)), base));
    for (const auto& [path, node] : earlier_) {
      const PathRecord record = TRY(paths_.at(path));
      // A mirror has applied these already, and a pull does not go back on that unasked.
      const bool is_applied = destination_.place.mirrored &&
                              (!options_.paths.contains(path) || changed_later_.contains(path));
      if (!pending.contains(path) && !is_applied) TRY(consider(path, record, record.newest));
    }
    if (destination_.tree != operation_.workspace) {
      for (const RelPath& top : options_.paths.empty() ? PathSet{RelPath()} : options_.paths)
        TRY(add_missing(top));
    }
    if (options_.accepts_paths)
      for (const RelPath& path : options_.paths) TRY(add_named(path));
    return std::move(incomings_);
  }

  // Those that were pending only to be named as left out, with their bases.
  const Nodes& named_once() const { return named_once_; }

 private:
  Status find_later_changes(int64_t last_entry) {
    Steps& steps = operation_.history.steps();
    for (const StepEntry& entry : TRY(steps.entries_after(destination_.place.id, last_entry))) {
      changed_later_.insert(entry.path);
      if (entry.changes_base() && TRY(steps.of(entry)).info.kind == StepKind::kPush)
        bases_before_push_.try_emplace(entry.path, *entry.base_before);
    }
    return {};
  }

  Node version_of(const RelPath& path, const PathRecord& record) const {
    const auto earlier = earlier_.find(path);
    Node node = earlier != earlier_.end() ? earlier->second : record.newest;
    if (node.is_file() && operation_.sandbox != nullptr)
      node.mtime_ns = operation_.sandbox->clock_skew().translate(node.mtime_ns, Role::kHost);
    return node;
  }

  // Rules that came after the chosen step do not keep its versions back.
  bool was_seen_at_step(const RelPath& path, const PathRecord& record) const {
    return earlier_.contains(path) || (options_.at && record.seen_until >= options_.at);
  }

  Status consider(const RelPath& path, const PathRecord& record, const Node& base) {
    const Node theirs = version_of(path, record);
    if (!is_chosen(options_.paths, path) &&
        !(theirs.is_folder() && is_above_chosen(options_.paths, path)))
      return {};
    const bool was_seen = was_seen_at_step(path, record);
    const bool is_hidden = record.is_out_of_sight() && !was_seen;
    if (record.reported().is_unsyncable() && record.reported().kind != sync::Kind::kSideFile &&
        (!was_seen || !record.is_out_of_sight() || same_version(base, theirs)))
      operation_.problems.set(
          path, sync::problem_of_node(Role::kSandbox, path, record.reported(), destination_.rules));
    // The chosen step knows nothing of what was pushed after it, and so must not take that back.
    if (const auto older = bases_before_push_.find(path); older != bases_before_push_.end()) {
      if (!same_version(older->second, theirs) && !is_hidden)
        incomings_[path] = {older->second, theirs};
    } else if (same_version(base, theirs)) {
      named_once_.emplace(path, base);
    } else if (!is_hidden) {
      incomings_[path] = {base, theirs};
    }
    return {};
  }

  Status add_missing(const RelPath& top) {
    const PinnedTree::Burst burst(*destination_.tree);
    return paths_.for_each(top, [&](const RelPath& path, const PathRecord& record) {
      const Node theirs = version_of(path, record);
      if ((!record.hidden_by || was_seen_at_step(path, record)) && !theirs.absent() &&
          has_vanished(destination_.tree->stat(path).code()))
        incomings_[path] = {{}, theirs};
      return true;
    });
  }

  Status add_named(const RelPath& path) {
    if (path.is_root() || !has_vanished(destination_.tree->stat(path).code())) return {};
    const PathRecord record = TRY(paths_.at(path));
    if (record.reported().absent() && version_of(path, record).absent() &&
        !incomings_.contains(path))
      return no_such_path(path, "sandbox");
    return add_missing(path);
  }

  Operation& operation_;
  const Destination& destination_;
  const PullOptions& options_;
  Paths& paths_ = operation_.history.paths();
  Nodes earlier_;          // the versions at the chosen step, where they are not the newest
  PathSet changed_later_;  // in the destination, after that step
  Nodes bases_before_push_;
  Incomings incomings_;
  Nodes named_once_;
};

Result<Rules> rules_for(const Destination& destination, const MergeOptions& options) {
  return rules_accepting(destination.rules, options.accepts_paths ? options.paths : PathSet());
}

// The host's files are guarded in the workspace, and all files elsewhere.
Merge::Guard guard_for(const MergeOptions& options, bool guards_all) {
  return {.accepts_all = options.accept_deletes,
          .accepted = options.accepts_paths ? options.paths : PathSet(),
          .protects = [guards_all](const PathRecord& record) {
            return guards_all || record.own().has_content() || record.seeded().has_content();
          }};
}

void announce_wipe(Operation& operation, size_t files, const char* culprit, const char* command) {
  operation.problems.set_summary(
      fmt::format("held: the {} deleted or emptied {} file{}, most of the workspace; the same {} "
                  "with --accept-deletes does so on the other side too",
                  culprit, files, files == 1 ? "" : "s", command));
}

void announce_kept(Operation& operation, const Merge& merge, Role editor) {
  for (const RelPath& path : merge.kept())
    operation.problems.announce(
        fmt::format("kept: {}: it was edited {}, and deleted or emptied on the other side",
                    printable(path.str()), sync::place_of(editor)));
}

// A pull that was cut short has changed files without their bases. Each base joins that step, or
// its undo would take the file back and leave the change counted as pulled.
Status settle_base(History& history, Place place, const RelPath& path, const Node& present,
                   const Incoming& incoming) {
  Steps& steps = history.steps();
  const std::optional<StepEntry> last = TRY(steps.latest_entry(place, path));
  if (last && !last->base_before && last->undone_by == 0 && same_version(last->after, present) &&
      TRY(steps.of(*last)).info.kind == StepKind::kPull) {
    OpenStep cut_short(StepKind::kPull);
    cut_short.id = last->step;
    TRY(steps.erase_entry(last->id));
    TRY(steps.record(cut_short, place, path,
                     {last->before, last->after, incoming.base, incoming.theirs, last->ownership}));
  }
  return history.paths().set_base(place, path, incoming.theirs);
}

// The files that the merge changed can be undone, and their bases with them. `present` gives what
// the folder has at a path.
Status move_bases(Operation& operation, const Merge& merge, Place place, const Nodes& present) {
  PathSet edited;
  for (const Edit& edit : merge.edits()) edited.insert(edit.origin);
  return operation.history.tables().transact([&]() -> Status {
    for (const auto& [path, node] : merge.settled()) {
      const Incoming& incoming = merge.incomings().at(path);
      if (edited.contains(path))
        TRY(move_base(operation, place, path, present.at(path), incoming.base, incoming.theirs));
      else
        TRY(settle_base(operation.history, place, path, node, incoming));
    }
    return {};
  });
}

// How the workspace differs from its bases.
Result<Incomings> host_changes(Operation& operation, const Destination& workspace,
                               const MergeOptions& options) {
  const Rules rules = TRY(rules_for(workspace, options));
  sync::Index index(workspace.tree, rules, operation.history.folder() + "/digests");
  TRY(index.refresh(sync::ScanMode::kFull));
  Paths& paths = operation.history.paths();
  const Nodes pending = TRY(paths.pending(workspace.place.id));

  Incomings incomings;
  PathSet unsyncable;
  for (const auto& [path, record] : index.records()) {
    const Node& node = record.node;
    if (node.is_unsyncable()) unsyncable.insert(path);
    if (!is_chosen(options.paths, path) && !is_above_chosen(options.paths, path)) continue;
    const auto found = pending.find(path);
    const PathRecord known = TRY(paths.at(path));
    const Node base = found != pending.end() ? found->second : known.newest;
    if (node.is_unavailable() || (node.is_unsyncable() && is_above_chosen(options.paths, path)))
      operation.problems.set(path, sync::problem_of_node(Role::kHost, path, node, rules));
    if (node.is_syncable() && !same_version(node, base)) incomings[path] = {base, node};
  }
  const auto add_if_deleted = [&](const RelPath& path, const Node& base) {
    if (!base.absent() && index.at(path).node.absent() && is_chosen(options.paths, path) &&
        !is_within(unsyncable, path))
      incomings[path] = {base, {}};
  };
  for (const auto& [path, base] : pending) add_if_deleted(path, base);
  TRY(paths.for_each({}, [&](const RelPath& path, const PathRecord& record) {
    if (!record.hidden_by && !pending.contains(path)) add_if_deleted(path, record.newest);
    return true;
  }));
  for (const RelPath& path : options.paths)
    if (!path.is_root() && !incomings.contains(path) &&
        has_vanished(workspace.tree->stat(path).code()))
      return no_such_path(path, "workspace");
  return incomings;
}

}  // namespace

Status inherit_bases(History& history, Place original, const Destination& destination) {
  Paths& paths = history.paths();
  Nodes candidates = TRY(paths.pending(destination.place.id));
  candidates.merge(TRY(paths.pending(original)));
  sync::Index index(destination.tree, Rules(), "");
  Nodes inherited;
  for (const auto& [path, unused] : candidates) {
    const Node base = TRY(paths.base(original, path));
    const Node seeded = TRY(paths.base(destination.place.id, path));
    if (!base.has_content() || same_version(base, seeded)) continue;
    const auto present = index.examine(path);
    if (present && present->node.same_content(base)) inherited.emplace(path, base);
  }
  return history.tables().transact([&]() -> Status {
    for (const auto& [path, base] : inherited)
      TRY(paths.set_base(destination.place.id, path, base));
    return {};
  });
}

Status pull(Operation& operation, const Destination& destination, const PullOptions& options) {
  Paths& paths = operation.history.paths();
  operation.step = OpenStep(StepKind::kPull);
  const bool is_copy = destination.tree != operation.workspace;
  if (is_copy) operation.step.info.detail = "to " + destination.place.folder;
  Destination accepting = destination;
  accepting.rules = TRY(rules_for(destination, options));
  PullSelection selection(operation, accepting, options);
  Incomings incomings = TRY(selection.gather());
  FolderTarget folder(operation, destination.place.id, destination.tree, accepting.rules);
  Merge merge(folder, std::move(incomings), Merge::OnConflict::kCopy);
  TRY(merge.plan());

  Merge::Guard guard = guard_for(options, is_copy);
  guard.state = {destination.place.holding, destination.place.lost};
  PathSet moved;
  if (const size_t held = TRY(merge.hold_wipe(guard, moved)); held > 0)
    announce_wipe(operation, held, "sandbox", "pull");
  TRY(merge.apply());
  announce_kept(operation, merge, Role::kHost);
  if (operation.dry_run) return {};

  return operation.history.tables().transact([&]() -> Status {
    TRY(move_bases(operation, merge, destination.place.id, merge.settled()));
    for (const auto& [path, base] : selection.named_once())
      TRY(paths.set_base(destination.place.id, path, base));
    if (!is_copy)
      for (const RelPath& path : moved) TRY(paths.set_own(path, merge.incomings().at(path).theirs));
    PlaceRecord place = destination.place;
    // A pull of other paths does not end a hold.
    place.holding = guard.state.holding || (place.holding && !options.paths.empty());
    place.lost = guard.state.lost;
    return paths.store_place(place);
  });
}

Status write_pull_as_patch(Operation& operation, const Destination& destination,
                           const PullOptions& options, PatchOptions patch) {
  Incomings incomings;
  TRY(operation.history.tables().read_consistently([&]() -> Status {
    incomings = TRY(PullSelection(operation, destination, options).gather());
    return {};
  }));
  PathSet accepted = options.paths;
  if (destination.place.mirrored)
    for (const auto& [path, incoming] : incomings) accepted.insert(path);
  FolderTarget folder(operation, destination.place.id, destination.tree,
                      TRY(rules_accepting(destination.rules, accepted)));
  Merge merge(folder, std::move(incomings), Merge::OnConflict::kCopy);
  TRY(merge.plan());
  TRY(merge.apply());

  std::vector<FileChange> changes;
  std::map<RelPath, const Edit*> edits;
  for (const Edit& edit : merge.edits()) {
    changes.push_back({edit.path, edit.expected, edit.wanted});
    edits.emplace(edit.path, &edit);
  }
  patch.read = [&](const RelPath& path, const Node& node) -> Result<std::string> {
    const Edit& edit = *edits.at(path);
    if (node.same_content(edit.expected)) return folder.read(path, node);
    if (edit.merged) return *edit.merged;
    return folder.versions().read_whole(edit.origin, node);
  };
  return write_patch(std::move(changes), patch);
}

Status push(Operation& operation, const Destination& workspace, const MergeOptions& options) {
  operation.step = OpenStep(StepKind::kPush);
  SandboxTarget sandbox(operation, Paths::Origin::kHost);
  Incomings incomings = TRY(host_changes(operation, workspace, options));
  Nodes present;
  // With the present time, the sandbox's builds take them for new.
  const int64_t now_ns = sandbox.now_ns();
  for (auto& [path, incoming] : incomings) {
    present.emplace(path, incoming.theirs);
    if (incoming.theirs.is_file()) incoming.theirs.mtime_ns = now_ns;
  }
  // They are the next merge's bases, and the host may edit them at any time.
  if (!operation.dry_run)
    std::ignore = copy_from_workspace(operation.history, *workspace.tree, present, Need::kCopy);
  Merge merge(sandbox, std::move(incomings), Merge::OnConflict::kCopy);
  TRY(merge.plan());
  Merge::Guard guard = guard_for(options, true);
  PathSet moved;
  if (const size_t held = TRY(merge.hold_wipe(guard, moved)); held > 0)
    announce_wipe(operation, held, "host", "push");
  TRY(merge.apply());
  announce_kept(operation, merge, Role::kSandbox);
  return operation.dry_run ? Status() : move_bases(operation, merge, workspace.place.id, present);
}

}  // namespace hermitfs::history
