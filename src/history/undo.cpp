#include "history/undo.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "history/merge.h"
#include "history/undo_selection.h"

namespace hermitfs::history {
namespace {

// What a selection's entries of one path in one place add up to.
struct Reversal : Transition {
  std::vector<int64_t> entries;  // the latest first
  int64_t step = 0;              // the number of the earliest
  bool is_broken = false;        // something else changed the path between two of them
  bool is_displaced = false;     // something that cannot cross took its place
  int64_t hidden_in = 0;         // the number of a step after which the rules left it out
  bool is_undone = true;         // by an earlier undo
  bool has_failed = false;       // so another undo is to try again
};
using Reversals = std::map<RelPath, Reversal>;

std::map<Place, Reversals> add_up(const Selection& selection) {
  std::map<Place, Reversals> places;
  for (const StepEntry& entry : std::views::reverse(selection.entries)) {
    Reversal& reversal = places[entry.place][entry.path];
    // Such an entry leaves the path's newest version as it was.
    const bool displaces = entry.after.is_unsyncable();
    if (reversal.entries.empty())
      reversal.before = reversal.after = displaces ? entry.before : entry.after;
    reversal.entries.push_back(entry.id);
    reversal.is_undone &= entry.undone_by != 0;
    if (entry.hides_path() && reversal.entries.size() == 1)
      reversal.hidden_in = selection.steps.at(entry.step).number;
    reversal.is_displaced |= displaces && !entry.hides_path();
    if (displaces) continue;
    reversal.step = selection.steps.at(entry.step).number;
    if (entry.changes_path() && !reversal.changes_path() && !reversal.is_broken)
      reversal.before = reversal.after = entry.after;
    reversal.is_broken |= entry.changes_path() && !same_version(entry.after, reversal.before);
    if (reversal.is_broken) continue;
    if (entry.changes_path()) reversal.before = entry.before;
    if (entry.changes_path()) reversal.ownership = entry.ownership;
    if (entry.base_before) reversal.base_before = entry.base_before;
    if (!reversal.base_after) reversal.base_after = entry.base_after;
  }
  return places;
}

// Takes back one selection: first in the sandbox, then in each folder.
class Rewind {
 public:
  Rewind(Operation& operation, const UndoOptions& options, const Selection& selection,
         Undone& undone)
      : operation_(operation),
        options_(options),
        selection_(selection),
        undone_(undone),
        places_(add_up(selection)) {}

  // Returns false if every path was as before those steps already.
  Result<bool> run() {
    const std::vector<PlaceRecord> folders = TRY(paths_.places());
    for (const PlaceRecord& folder : folders)
      if (folder.mirrored) TRY(leave_to_sync(folder));
    TRY(rewind_sandbox());
    for (const PlaceRecord& folder : folders) TRY(rewind_folder(folder));
    if (!operation_.dry_run) TRY(operation_.history.tables().transact([this] { return mark(); }));
    return had_work_;
  }

 private:
  // Where the two sides of a mirror agree, the host is changed, and the sync does the rest.
  Status leave_to_sync(const PlaceRecord& mirror) {
    is_mirror_ = true;
    for (const auto& [path, reversal] : places_[kSandbox]) {
      const bool is_on_host = places_[mirror.id].contains(path);
      if (options_.given_back.contains(path) ||
          (is_on_host &&
           (operation_.sandbox == nullptr || !TRY(paths_.is_pending(mirror.id, path)))))
        left_to_sync_.insert(path);
    }
    return {};
  }

  void name_as_kept(const RelPath& path, const std::string& reason) {
    had_work_ = true;
    if (named_.insert(path).second)
      operation_.problems.announce(
          fmt::format("not {}: {}: {}", options_.redo ? "redone" : "undone", printable(path.str()),
                      reason),
          true);
  }

  // It works from any folder.
  std::string command_for(const char* name, const std::string& flags, const RelPath& path) const {
    return fmt::format("`hermitfs {} {}{} -- {}`", name, shell_word(options_.mountpoint), flags,
                       shell_word(path.str()));
  }

  std::string undo_command(const RelPath& path, const Reversal& reversal) const {
    return command_for("undo", fmt::format(" --step {}", reversal.step), path);
  }

  void name_as_changed(const RelPath& path, const Reversal& reversal, sync::Role role) {
    const bool had_bytes = reversal.before.has_content() || reversal.is_broken;
    if (!had_bytes && !reversal.after.has_content()) return;
    std::string reason = "it has changed since";
    if (!is_mirror_) reason += ", " + sync::place_of(role);
    if (had_bytes)
      reason += "; to get the earlier version, move it away and run " +
                (pulled_later_.contains(path) ? command_for("pull", "", path)
                                              : undo_command(path, reversal));
    name_as_kept(path, reason);
  }

  Result<bool> has_changed_after(const RelPath& path, int64_t entry_id) {
    const std::optional<StepEntry> last = TRY(steps_.latest_entry(kSandbox, path));
    if (!last || last->id <= entry_id) return false;
    const StepKind kind = TRY(steps_.of(*last)).info.kind;
    return kind != StepKind::kUndo && kind != StepKind::kRedo;
  }

  // What happened to a path once the rules left it out is unrecorded, and may be anybody's work. So
  // it goes back only if it is named, which also lets the history see it.
  Status uncover_hidden() {
    Reversals& reversals = places_[kSandbox];
    Reversals unrecorded;
    for (auto& [path, reversal] : reversals) {
      if (reversal.hidden_in == 0) continue;
      const PathRecord record = TRY(paths_.at(path));
      const auto parent = reversals.find(path.parent());
      const bool is_top = parent == reversals.end() || parent->second.hidden_in == 0;
      if (!record.is_out_of_sight() && !options_.paths.empty() &&
          !TRY(has_changed_after(path, reversal.entries.front()))) {
        reversal.after = record.reported();
        if (is_top) TRY(find_unrecorded(path, reversal, unrecorded));
      } else if (record.is_out_of_sight() || !same_version(record.newest, reversal.after)) {
        still_hidden_.insert(path);
        if (still_hidden_.contains(path.parent())) named_.insert(path);
        name_as_kept(path,
                     "the step made it each side's own, so its changes there are unrecorded; "
                     "to take back all of them, run " +
                         command_for("undo", fmt::format(" --step {}", reversal.hidden_in), path));
      }
    }
    reversals.merge(unrecorded);
    return {};
  }

  // The paths that have appeared below `top`, but for those that would not have crossed anyway.
  Status find_unrecorded(const RelPath& top, const Reversal& hiding, Reversals& found) {
    if (!operation_.workspace) return {};
    const Rules rules = TRY(options_.rules_of(*operation_.workspace));
    return paths_.for_each(top, [&](const RelPath& path, const PathRecord& record) -> Result<bool> {
      const Node& node = record.reported();
      const bool is_marker = node.is_file() && path.parent() == top && steers_rules(path.name());
      if (node.is_syncable() && is_chosen(options_.paths, path) &&
          (is_marker || rules.judge(path, Rules::type_of(node.file_mode())).goes_up()) &&
          !TRY(has_changed_after(path, hiding.entries.front())))
        found.emplace(path, Reversal{{.after = node}, hiding.entries, hiding.hidden_in});
      return true;
    });
  }

  // An undo that was cut off has not marked its entries. The next one finishes it, and so must not
  // pass on to an earlier step.
  Status note_if_cut_off(const RelPath& path, const Reversal& reversal) {
    const std::optional<StepEntry> last = TRY(steps_.latest_entry(kSandbox, path));
    if (reversal.is_undone || !last || last->id <= reversal.entries.front()) return {};
    const StepInfo by = TRY(steps_.of(*last)).info;
    // A mirror's sync may have done this as a part of another step's undo.
    if (by.kind != operation_.step.info.kind ||
        (is_mirror_ && by.detail != operation_.step.info.detail))
      return {};
    had_work_ = true;
    restored_in_sandbox_.insert(path);
    return {};
  }

  // A restored file gets the present time, so that a build sees the change.
  Result<Incomings> select(Target& target, Reversals& reversals, const PathSet& skipped) {
    Incomings incomings;
    const int64_t now_ns = target.now_ns();
    for (const auto& [path, reversal] : reversals) {
      if (skipped.contains(path)) continue;
      if (reversal.is_displaced && TRY(target.look(path)).is_unsyncable()) {
        name_as_kept(path,
                     "the sandbox has a link or a special file in its place; remove that "
                     "there, and run " +
                         command_for("undo", "", path));
        continue;
      }
      if (reversal.is_broken) name_as_changed(path, reversal, target.role());
      if (!reversal.changes_path()) continue;
      if (target.role() == sync::Role::kSandbox && !is_mirror_ &&
          TRY(paths_.at(path)).is_out_of_sight()) {
        if (reversal.before.has_content() || reversal.after.has_content())
          name_as_kept(path, "each side keeps its own; to take it back, run " +
                                 undo_command(path, reversal));
        continue;
      }
      const Node present = TRY(target.look(path));
      const bool is_untouched = same_version(present, reversal.after) ||
                                (present.is_folder() && reversal.after.is_folder());
      const bool was_moved_away =
          present.absent() && options_.step && options_.paths.contains(path);
      if (present.is_unavailable() || is_untouched || was_moved_away) {
        Node wanted = reversal.before;
        // A mirror's sync must find a held path just as it last agreed on it.
        if (wanted.is_file() && !(is_mirror_ && target.role() == sync::Role::kSandbox))
          wanted.mtime_ns = now_ns;
        incomings[path] = {present.is_unavailable() ? reversal.after : present, wanted, true,
                           reversal.ownership};
      } else if (!same_version(present, reversal.before)) {
        name_as_changed(path, reversal, target.role());
      } else if (target.role() == sync::Role::kSandbox) {
        TRY(note_if_cut_off(path, reversal));
      }
    }
    return incomings;
  }

  Status carry_out(Merge& merge, Reversals& reversals, sync::Role role) {
    TRY(merge.plan());
    TRY(merge.apply());
    for (const auto& [path, incoming] : merge.incomings()) {
      const auto reversal = reversals.find(path);
      if (merge.kept().contains(path))
        name_as_changed(path,
                        reversal != reversals.end() ? reversal->second : places_[kSandbox].at(path),
                        role);
      else if (!merge.settled().contains(path) && reversal != reversals.end())
        had_work_ = reversal->second.has_failed = true;
    }
    for (const Edit& edit : merge.edits()) {
      had_work_ = true;
      // A version that is gone or damaged would block every later undo.
      const int code = edit.outcome.code();
      if ((code == ENOENT || code == kDamaged) && reversals.contains(edit.path))
        reversals.at(edit.path).has_failed = false;
    }
    return {};
  }

  Status rewind_sandbox() {
    SandboxTarget sandbox(operation_, Paths::Origin::kSandbox);
    TRY(uncover_hidden());
    Reversals& reversals = places_[kSandbox];
    PathSet skipped = left_to_sync_;
    skipped.insert(still_hidden_.begin(), still_hidden_.end());
    Incomings incomings = TRY(select(sandbox, reversals, skipped));
    Merge merge(sandbox, std::move(incomings), Merge::OnConflict::kKeepOurs);
    TRY(carry_out(merge, reversals, sandbox.role()));
    for (const Edit& edit : merge.edits())
      if (edit.outcome && reversals.contains(edit.path)) restored_in_sandbox_.insert(edit.path);
    return {};
  }

  // The entries with which later steps brought the undone changes to this folder.
  Result<std::map<RelPath, StepEntry>> applications(Place place) {
    std::map<RelPath, StepEntry> found;
    for (const RelPath& path : options_.redo ? PathSet() : restored_in_sandbox_) {
      const Reversal& reversal = places_[kSandbox].at(path);
      std::optional<StepEntry> entry = TRY(steps_.latest_entry(place, path));
      if (entry && !places_[place].contains(path) && entry->id > reversal.entries.front() &&
          same_version(entry->base_after.value_or(entry->after), reversal.after))
        found.emplace(path, std::move(*entry));
    }
    return found;
  }

  Status rewind_folder(PlaceRecord place) {
    Reversals& reversals = places_[place.id];
    const std::map<RelPath, StepEntry> applied = TRY(applications(place.id));
    if (reversals.empty() && applied.empty()) return {};
    const bool is_workspace =
        operation_.workspace && operation_.workspace->root_path() == place.folder;
    const auto tree = is_workspace ? operation_.workspace : PinnedTree::pin(place.folder);
    if (!tree) {
      had_work_ = true;
      operation_.problems.announce("not undone in " + tree.error().message, true);
      return {};
    }
    const Rules rules = TRY(options_.rules_of(**tree));
    FolderTarget folder(operation_, place.id, *tree, TRY(rules_accepting(rules, options_.paths)));
    Incomings incomings = TRY(select(folder, reversals, {}));
    for (const auto& [path, entry] : applied) {
      const Reversal& reversal = places_[kSandbox].at(path);
      if (!entry.changes_path()) continue;
      if (!place.mirrored) pulled_later_.insert(path);
      Node wanted = reversal.before;
      if (wanted.is_file()) wanted.mtime_ns = folder.now_ns();
      const Node present = TRY(folder.look(path));
      if (same_version(present, entry.after))
        incomings[path] = {reversal.after, wanted, same_version(wanted, entry.before),
                           entry.ownership};
      else if (!same_version(present, wanted))
        name_as_changed(path, reversal, folder.role());
    }
    Merge merge(folder, std::move(incomings), Merge::OnConflict::kKeepOurs);
    TRY(carry_out(merge, reversals, folder.role()));

    const auto recovered = std::ranges::count_if(merge.edits(), [](const Edit& edit) {
      return edit.outcome && sync::loses_content({.now = {edit.wanted, edit.expected}});
    });
    if (place.mirrored) undone_.recovered += recovered;
    place.lost -= std::min<uint64_t>(place.lost, recovered);
    if (operation_.dry_run) return {};
    return operation_.history.tables().transact([&]() -> Status {
      TRY(rewind_bases(place, folder, merge, applied));
      return paths_.store_place(place);
    });
  }

  Status rewind_bases(const PlaceRecord& place, FolderTarget& folder, const Merge& merge,
                      const std::map<RelPath, StepEntry>& applied) {
    const auto rewind = [&](const RelPath& path, const Node& from, const Node& to) -> Status {
      const Node present = TRY(folder.look(path));
      if (place.mirrored && !same_version(to, TRY(paths_.at(path)).newest))
        undone_.held_again.emplace(path, to);
      had_work_ = true;
      return move_base(operation_, place.id, path, present, from, to);
    };
    for (const auto& [path, reversal] : places_[place.id]) {
      // A push's base goes back only if the sandbox's file did.
      const bool is_back = reversal.changes_path() ? merge.settled().contains(path)
                                                   : !places_[kSandbox].contains(path) ||
                                                         restored_in_sandbox_.contains(path);
      if (reversal.changes_base() && is_back &&
          same_version(TRY(paths_.base(place.id, path)), *reversal.base_after))
        TRY(rewind(path, *reversal.base_after, *reversal.base_before));
    }
    for (const auto& [path, entry] : applied) {
      const Reversal& reversal = places_[kSandbox].at(path);
      if (merge.settled().contains(path) && !merge.kept().contains(path))
        TRY(rewind(path, reversal.after, reversal.before));
      else if (!entry.changes_path() && entry.base_before)
        TRY(rewind(path, reversal.after, *entry.base_before));
    }
    return {};
  }

  Status mark() {
    // A bare undo must get past what it cannot take back. One that names its steps need not.
    if (options_.names_steps() && !had_work_) return {};
    // To take back an undo is to do its steps again.
    if (options_.paths.empty())
      for (const auto& [id, step] : selection_.steps)
        if (step.info.kind == StepKind::kUndo) TRY(steps_.unmark_undone(id));
    PathSet failed = options_.names_steps() ? named_ : PathSet();
    for (const auto& [place, reversals] : places_)
      for (const auto& [path, reversal] : reversals)
        if (reversal.has_failed) failed.insert(path);
    for (const StepEntry& entry : selection_.entries)
      if (!failed.contains(entry.path)) TRY(steps_.mark_undone(entry.id, operation_.step.id));
    return {};
  }

  Operation& operation_;
  const UndoOptions& options_;
  const Selection& selection_;
  Undone& undone_;
  Paths& paths_ = operation_.history.paths();
  Steps& steps_ = operation_.history.steps();
  std::map<Place, Reversals> places_;
  bool is_mirror_ = false;
  bool had_work_ = false;
  PathSet left_to_sync_;
  PathSet still_hidden_;
  PathSet restored_in_sandbox_;
  // The step has no entry for them on the host, so only a pull restores them.
  PathSet pulled_later_;
  PathSet named_;
};

Error nothing_to_undo(const UndoOptions& options) {
  if (options.redo) return {ENOENT, "there is nothing to redo"};
  if (options.paths.empty()) return {ENOENT, "there is nothing to undo"};
  return {ENOENT,
          fmt::format("there is nothing to undo at {}{}", printable(options.paths.begin()->str()),
                      options.paths.size() > 1 ? " or the other paths" : "")};
}

}  // namespace

Result<Undone> undo(Operation& operation, const UndoOptions& options) {
  operation.step = OpenStep(options.redo ? StepKind::kRedo : StepKind::kUndo);
  Undone undone;
  for (Selector selector(operation.history, options);;) {
    const Selection selection = TRY(selector.next());
    // While deletions are held, every command advises an undo. That undo must give those files
    // back, and not take back the work of the later commands.
    if (!options.given_back.empty() &&
        std::ranges::none_of(selection.entries, [&](const StepEntry& entry) {
          return options.given_back.contains(entry.path);
        })) {
      operation.step.info.detail = "held deletions";
      return undone;
    }
    if (selection.entries.empty()) return nothing_to_undo(options);
    operation.step.info.detail = selection.describe();
    const bool had_work = TRY(Rewind(operation, options, selection, undone).run());
    if (had_work || options.names_steps() || !options.given_back.empty()) return undone;
  }
}

}  // namespace hermitfs::history
