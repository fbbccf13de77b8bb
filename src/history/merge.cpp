#include "history/merge.h"

#include <fmt/format.h>

#include <ranges>

#include "base/text.h"
#include "history/git_library.h"
#include "sync/conflict_name.h"
#include "sync/plan_recorder.h"

namespace hermitfs::history {
namespace {

using sync::Role;

// All three versions are in memory at once.
constexpr uint64_t kLargestMerged = 16 << 20;
constexpr size_t kConflictTagLength = 12;

}  // namespace

Result<Node> Merge::ours(const RelPath& path) {
  if (const auto known = ours_.find(path); known != ours_.end()) return known->second;
  const Node node = TRY(target_.look(path));
  ours_.emplace(path, node);
  state_.observe(Role::kHost, path, without_time(node));
  return node;
}

Status Merge::load(const RelPath& path, const Incoming& incoming) {
  const Node present = without_time(TRY(ours(path)));
  const Node base = without_time(incoming.base);
  // A file that differs in no more than its mode, as after a clone, is no reason to refuse.
  const bool is_as_base = present.same_content(base) && incoming.theirs.kind != base.kind;
  state_.set_base(path, {.nodes = {is_as_base ? present : base, base}});
  state_.observe(Role::kSandbox, path, without_time(incoming.theirs));
  return {};
}

// The folders above each path, and what the target has in the folders that are to go.
Status Merge::load_surroundings() {
  PathSet folders;
  for (const auto& [path, incoming] : incomings_) {
    for (RelPath folder = path.parent();
         !folder.is_root() && !incomings_.contains(folder) && folders.insert(folder).second;
         folder = folder.parent()) {
      const Node present = TRY(ours(folder));
      const Node newest = TRY(target_.operation().history.paths().at(folder)).newest;
      const Node node = present.is_folder() ? present : newest.is_folder() ? newest : kNewFolder;
      TRY(load(folder, {node, node}));
    }
    if (!ours_.at(path).is_folder() || incoming.theirs.is_folder()) continue;
    for (const RelPath& child : TRY(target_.children(path))) TRY(ours(child));
  }
  return {};
}

// A chmod on one side and an edit on the other both hold.
void Merge::merge_mode(const RelPath& path, const Incoming& incoming) {
  Node present = without_time(ours_.at(path));
  if (!present.is_file() || present.mode != incoming.base.mode || !incoming.theirs.is_file() ||
      !incoming.theirs.same_content(incoming.base))
    return;
  state_.set_base(path, {.nodes = {present, present}});
  present.mode = incoming.theirs.mode;
  state_.observe(Role::kSandbox, path, present);
}

Status Merge::merge_by_line(const RelPath& path, const Incoming& incoming) {
  const Node present = ours_.at(path);
  for (const Node* node : {&incoming.base, &present, &incoming.theirs})
    if (!node->is_file() || node->size > kLargestMerged) return {};
  const Result<std::string> base = target_.versions().read_whole(path, incoming.base);
  const Result<std::string> theirs = target_.versions().read_whole(path, incoming.theirs);
  const Result<std::string> own = target_.read(path, present);
  if (!base || !theirs || !own) return {};
  std::optional<std::string> merged = TRY(merge_lines(*base, *own, *theirs));
  if (!merged) return {};
  state_.set_base(path, {.nodes = {without_time(present), without_time(incoming.base)}});
  Node result = with_bytes(without_time(incoming.theirs), *merged);
  state_.observe(Role::kSandbox, path, result);
  merged_.emplace(path, std::move(*merged));
  return {};
}

Status Merge::plan() {
  for (const auto& [path, incoming] : incomings_) TRY(load(path, incoming));
  TRY(load_surroundings());
  TRY(target_.survey(incomings_));
  for (const auto& [path, incoming] : incomings_) {
    merge_mode(path, incoming);
    if (sync::decide(state_.at(path)) == sync::Action::kConflict)
      TRY(merge_by_line(path, incoming));
  }

  // What would go the other way is planned too, and dropped.
  const sync::Plan plan =
      sync::reconcile(state_, {.veto = [this](const sync::Change& change) {
                        return change.to == Role::kHost ? target_.veto(change) : std::nullopt;
                      }});
  sync::Problems& problems = target_.operation().problems;
  for (const auto& [path, problem] : plan.vetoes) {
    problems.set(path, problem);
    refused_.insert(path);
  }
  for (const sync::Row* row : plan.waiting) {
    sync::Problem problem =
        sync::problem_of_node(target_.role(), row->first, ours_.at(row->first), Rules());
    problem.fails_sync = true;
    problems.set(row->first, std::move(problem));
    refused_.insert(row->first);
  }
  for (const sync::Change& change : plan.additions.host) TRY(add_edit(change, false));
  for (const sync::Change& change : sync::removals_from_host(plan.host_removals))
    TRY(add_edit(change, true));
  PathSet planned;
  for (const Edit& edit : edits_) planned.insert(edit.origin);

  for (const auto& [path, incoming] : incomings_) {
    const sync::Action action = sync::decide(state_.at(path));
    const Node& present = ours_.at(path);
    if (planned.contains(path) || is_within(refused_, path)) continue;
    if (action == sync::Action::kNoChange || action == sync::Action::kPush) {
      settled_.emplace(path, present);
      if (!present.same_content(incoming.theirs) && !incoming.base.same_content(incoming.theirs))
        kept_.insert(path);
    } else if (!incoming.theirs.absent()) {
      TRY(resolve_conflict(path));
    }
  }
  return {};
}

Status Merge::add_edit(const sync::Change& change, bool is_late) {
  Edit edit{.path = change.path,
            .origin = change.path,
            .expected = ours_.at(change.path),
            .wanted = change.source,
            .is_late = is_late};
  if (change.keeps_mode) edit.wanted.mode = edit.expected.mode;
  if (auto merged = merged_.extract(change.path)) edit.merged = std::move(merged.mapped());
  if (edit.wanted.is_file())
    edit.wanted.mtime_ns = edit.wanted.same_content(edit.expected) ? edit.expected.mtime_ns
                           : edit.merged                           ? target_.now_ns()
                                         : incomings_.at(change.path).theirs.mtime_ns;
  if (same_version(edit.wanted, edit.expected))
    settled_.emplace(edit.path, edit.expected);
  else
    edits_.push_back(std::move(edit));
  return {};
}

// A copy is named by its digest, so that a pull that was cut short finds it again.
Status Merge::resolve_conflict(const RelPath& path) {
  if (settled_.contains(path)) return {};
  const Node theirs = incomings_.at(path).theirs;
  const Node present = ours_.at(path);
  sync::Problems& problems = target_.operation().problems;
  if (on_conflict_ == OnConflict::kKeepOurs) {
    kept_.insert(path);
    return {};
  }
  refused_.insert(path);
  if (auto veto = target_.veto({.path = path, .expected = present, .source = theirs}))
    return problems.set(path, std::move(*veto)), Status();

  const bool is_up = target_.role() == Role::kSandbox;
  const Node& copied = is_up ? present : theirs;
  const Result<RelPath> copy =
      sync::conflict_path(path, copied.digest.hex().substr(0, kConflictTagLength));
  const bool may_copy = copy && copied.is_file() && !present.absent() && !theirs.is_folder();
  const Node beside = may_copy ? TRY(target_.look(*copy)) : Node();
  if (!may_copy || !(beside.absent() || beside.same_content(copied))) {
    problems.set(path, {sync::Problem::Topic::kConflict,
                        "there is something else in its way " + sync::place_of(target_.role()) +
                            "; move that away",
                        true});
    return {};
  }
  if (beside.absent())
    edits_.push_back({.path = *copy, .origin = path, .wanted = copied, .settles = !is_up});
  if (is_up)
    edits_.push_back({.path = path, .origin = path, .expected = present, .wanted = theirs});
  else if (!beside.absent())
    settled_.emplace(path, present);
  return {};
}

Result<size_t> Merge::hold_wipe(Guard& guard, PathSet& moved) {
  Paths& paths = target_.operation().history.paths();
  sync::Rows losses;
  for (const Edit& edit : edits_) {
    if (edit.path != edit.origin) continue;
    const sync::Row& row = *state_.rows().find(edit.path);
    if (edit.wanted.has_content()) state_.note_arrival(edit.path);
    if ((!edit.is_late && !sync::loses_content(row.second)) || guard.accepted.contains(edit.path))
      continue;
    const PathRecord record = TRY(paths.at(edit.path));
    state_.set_base(edit.path,
                    {.nodes = row.second.base.nodes, .supplied = guard.protects(record)});
    losses.push_back(&row);
  }
  const auto others = [&](const std::function<bool(const RelPath&)>& visit) {
    std::ignore = paths.for_each({}, [&](const RelPath& path, const PathRecord& record) {
      const bool stays = incomings_.contains(path) ? incomings_.at(path).base.has_content() &&
                                                         !sync::is_guarded(state_.at(path))
                                                   : record.newest.has_content();
      return !stays || !guard.protects(record) || visit(path);
    });
  };
  sync::WipeGuard wipe_guard(state_, others);
  wipe_guard.resume(guard.state);
  const bool allowed = wipe_guard.allows(losses, guard.accepts_all);
  guard.state = wipe_guard.state();
  if (allowed) {
    for (const Edit& edit : edits_)
      if (edit.expected.absent() && state_.at(edit.path).base.supplied) moved.insert(edit.path);
    return 0;
  }
  PathSet held;
  for (const sync::Row* row : losses) held.insert(row->first);
  std::erase_if(edits_, [&](const Edit& edit) {
    return is_within(held, edit.path) && !guard.accepted.contains(edit.path);
  });
  refused_.merge(held);
  return wipe_guard.held_files();
}

Status Merge::apply() {
  if (!target_.operation().dry_run) TRY(target_.apply(edits_));
  for (const Edit& edit : edits_) {
    report(edit);
    if (edit.outcome && edit.settles && incomings_.contains(edit.origin))
      settled_[edit.origin] = edit.path == edit.origin ? edit.wanted : ours_.at(edit.origin);
  }
  settle_folders();
  return {};
}

// A folder that stays only for what the target has of its own in it needs no further merge.
void Merge::settle_folders() {
  PathSet unsettled;
  for (const auto& [path, incoming] : std::views::reverse(incomings_)) {
    if (settled_.contains(path)) continue;
    if (incoming.theirs.absent() && ours_.at(path).is_folder() && !is_within(refused_, path) &&
        !is_above_chosen(unsettled, path))
      settled_.emplace(path, ours_.at(path));
    else
      unsettled.insert(path);
  }
}

void Merge::report(const Edit& edit) {
  Operation& operation = target_.operation();
  if (!edit.outcome) {
    refused_.insert(edit.origin);
    sync::Problem problem = sync::problem_of_failure(target_.role(), edit.outcome.error());
    return operation.problems.set(edit.origin, std::move(problem));
  }
  const bool is_copy = edit.path != edit.origin;
  operation.changes.try_emplace(edit.path, is_copy                  ? "conflict"
                                           : edit.wanted.absent()   ? "delete"
                                           : edit.expected.absent() ? "add"
                                                                    : "update");
  if (is_copy)
    operation.problems.announce(
        fmt::format("conflict: {}: both sides changed it; the host's version stays, and the "
                    "sandbox's is {}",
                    printable(edit.origin.str()), printable(edit.path.str())),
        true);
}

Status move_base(Operation& operation, Place place, const RelPath& path, const Node& present,
                 const Node& from, const Node& to) {
  TRY(operation.history.steps().record(operation.step, place, path, {present, present, from, to}));
  return operation.history.paths().set_base(place, path, to);
}

}  // namespace hermitfs::history
