#include "history/target.h"

#include <fcntl.h>

#include <filesystem>

#include "history/intents.h"
#include "policy/default_rules.h"
#include "sync/flush.h"
#include "tree/temp_name.h"
#include "tree/tree_walk.h"

namespace hermitfs::history {
namespace {

bool replaces_bytes(const Edit& edit) {
  return has_bytes(edit.expected) && !edit.expected.same_content(edit.wanted);
}

bool brings_bytes(const Edit& edit) {
  return has_bytes(edit.wanted) && !edit.expected.same_content(edit.wanted);
}

Error cannot_keep(const Error& error) {
  return error.code == sync::kRaced ? error : error.within("its present content cannot be kept");
}

// In remote mode no scan would ever find them.
void remove_temp_files(PinnedTree& tree, const RelPath& folder) {
  std::ignore = tree.for_each_name(folder, [&](int, const Entry& entry) -> Status {
    const RelPath path = TRY(folder.child(entry.name));
    if (is_temp_name(entry.name)) std::ignore = tree.unlink(path);
    return {};
  });
}

Status erase_unmade(Steps& steps, const PlaceRecord& place, const std::vector<StepEntry>& entries) {
  const auto tree = PinnedTree::pin(place.folder);
  if (!tree) return {};
  sync::Index index(*tree, Rules(), "");
  PathSet folders;
  for (const StepEntry& entry : entries) {
    if (entry.place != place.id || !entry.changes_path() || entry.base_before) continue;
    if (folders.insert(entry.path.parent()).second) remove_temp_files(**tree, entry.path.parent());
    const auto present = index.examine(entry.path);
    if (present && same_version(present->node, entry.before)) TRY(steps.erase_entry(entry.id));
  }
  return {};
}

}  // namespace

Status recover_steps(History& history) {
  Steps& steps = history.steps();
  for (const Step& step : TRY(steps.abandoned())) {
    const StepKind kind = step.info.kind;
    if (kind != StepKind::kPull && kind != StepKind::kUndo && kind != StepKind::kRedo) continue;
    const std::vector<StepEntry> entries = TRY(steps.entries(step.id));
    TRY(history.tables().transact([&]() -> Status {
      for (const PlaceRecord& place : TRY(history.paths().places()))
        TRY(erase_unmade(steps, place, entries));
      return {};
    }));
  }
  return steps.close_abandoned();
}

std::optional<Ownership> unusual_ownership(PinnedTree& tree, const RelPath& path) {
  const Result<UniqueFd> file = tree.open_fd(path, O_PATH);
  std::optional<Ownership> ownership = file ? read_ownership(file->get()) : std::nullopt;
  if (ownership && ownership->user == ::geteuid() && ownership->group == ::getegid() &&
      ownership->attributes.empty())
    ownership.reset();
  return ownership;
}

Result<Rules> rules_accepting(const Rules& rules, const PathSet& accepted) {
  std::vector<RelPath> restricted;
  for (const RelPath& path : accepted) {
    using enum Rules::EntryType;
    const auto is_free = [&](Rules::EntryType type) {
      return rules.judge(path, type).comes_down();
    };
    if (!path.is_root() && !(is_free(kFile) && is_free(kFolder) && is_free(kSymlink)))
      restricted.push_back(path);
  }
  return rules.allowing(restricted);
}

Result<Rules> rules_revealing(History& history, const Rules& rules, const PathSet& named) {
  std::vector<RelPath> hidden;
  for (const RelPath& path : named) {
    if (path.is_root()) continue;
    using enum Rules::EntryType;
    bool is_hidden = !rules.judge(path, kFile).goes_up() || !rules.judge(path, kFolder).goes_up();
    // The sandbox's own files may hide it too.
    for (RelPath above = path; !is_hidden && !above.is_root(); above = above.parent())
      is_hidden = TRY(history.paths().at(above)).reported().kind == sync::Kind::kLeftOut;
    if (!is_hidden) continue;
    hidden.push_back(path);
    // An undo must see the marker that has hidden a folder of the project, to take it away.
    if (!TRY(history.paths().at(path)).newest.is_folder()) continue;
    for (const std::string_view marker : kDependencyMarkers)
      if (Result<RelPath> child = path.child(marker)) hidden.push_back(std::move(*child));
  }
  return rules.allowing(hidden);
}

Status Target::offer(const Edit& edit) {
  if (!brings_bytes(edit)) return {};
  if (!edit.merged) return versions_.offer(edit.path, edit.origin, edit.wanted);
  versions_.offer(edit.path, *edit.merged);
  History& history = operation_.history;
  ContentWriter writer(history.store(), history.room_for(Need::kKept));
  ContentLabel label = TRY(history.label_for_next_step(edit.path));
  writer.begin(std::move(label), edit.merged->size());
  TRY(writer.add(*edit.merged));
  TRY(writer.end(edit.wanted));
  return writer.flush();
}

sync::TransferItem Target::item_for(const Edit& edit) {
  return {.delta = {.path = edit.path, .expected = edit.expected, .wanted = edit.wanted},
          .origin = edit.path};
}

void Target::note_outcomes(const std::vector<Edit*>& sent, std::vector<sync::Outcome>& outcomes,
                           const Status& failure) {
  for (size_t index = 0; index < sent.size(); ++index) {
    if (index >= outcomes.size())
      sent[index]->outcome = failure ? Error{EPROTO, "its outcome is unknown"} : failure.error();
    else if (outcomes[index].code != 0)
      sent[index]->outcome = Error{outcomes[index].code, std::move(outcomes[index].message)};
  }
}

FolderTarget::FolderTarget(Operation& operation, Place place, std::shared_ptr<PinnedTree> tree,
                           Rules rules)
    : Target(operation),
      place_(place),
      tree_(std::move(tree)),
      rules_(std::move(rules)),
      policy_(*tree_, surroundings_, rules_, nullptr),
      replica_(tree_, Rules(), "", this) {}

Result<Node> FolderTarget::look(const RelPath& path) {
  return TRY(replica_.index().examine(path)).node;
}

Result<std::vector<RelPath>> FolderTarget::children(const RelPath& folder) {
  std::vector<RelPath> paths;
  // A folder that cannot be listed cannot be removed either, and says so then.
  std::ignore = tree_->for_each_name(folder, [&](int, const Entry& entry) -> Status {
    paths.push_back(TRY(folder.child(entry.name)));
    return {};
  });
  return paths;
}

Result<std::string> FolderTarget::read(const RelPath& path, const Node& node) {
  return Versions(operation_.history.store(), tree_).read_whole(path, node);
}

Status FolderTarget::survey(const Incomings& incomings) {
  incomings_ = &incomings;
  PathSet folders{RelPath()};
  for (const auto& [path, incoming] : incomings) {
    surroundings_.observe(sync::Role::kSandbox, path, incoming.theirs);
    RelPath folder = incoming.theirs.has_content() ? path.parent() : path;
    while (folders.insert(folder).second) folder = folder.parent();
    if (incoming.theirs.is_symlink()) TRY(survey_links(path, incoming.theirs));
  }
  for (const RelPath& folder : folders) TRY(survey_markers(folder));
  return {};
}

// The names that could make a repository of `folder`, together with those that come.
Status FolderTarget::survey_markers(const RelPath& folder) {
  for (const char* name : {"objects", "refs", "HEAD", "commondir"}) {
    const Result<RelPath> path = folder.child(name);
    if (path && tree_->stat(*path))
      surroundings_.observe(sync::Role::kHost, *path, TRY(look(*path)));
  }
  return {};
}

// The host's own links out of the folder, wherever `link` could lead on to one.
Status FolderTarget::survey_links(const RelPath& link, const Node& node) {
  Result<std::string> target = versions_.read_whole(link, node);
  if (!target && operation_.sandbox != nullptr) {
    TRY(fetch(operation_.history, operation_.sandbox->source(), {{link, node}}, Need::kKept));
    target = versions_.read_whole(link, node);
  }
  const std::optional<RelPath> named = target ? link_destination(link, *target) : std::nullopt;
  if (!named) return {};
  std::error_code missing;
  const std::filesystem::path root = tree_->root_path();
  const std::string reached =
      std::filesystem::canonical(root / named->str(), missing).lexically_relative(root);
  const Result<RelPath> top = RelPath::parse(reached == "." ? "" : reached);
  TreeWalk walk(*tree_);
  if (missing || !top || !walk.enter(*top)) return {};
  while (const std::optional<TreeWalk::Item> item = TRY(walk.next())) {
    if (item->attr.is_folder() && rules_.judge(item->path, Rules::EntryType::kFolder).goes_up())
      std::ignore = walk.enter(item->path);
    if (item->attr.is_symlink())
      surroundings_.observe(sync::Role::kHost, item->path, TRY(look(item->path)));
  }
  return {};
}

bool FolderTarget::is_trusted(const RelPath& path) const {
  const auto found = incomings_->find(path);
  return found != incomings_->end() && found->second.is_trusted;
}

std::optional<sync::Problem> FolderTarget::veto(const sync::Change& change) {
  // A folder that is made again only to hold a path is judged with that path.
  if (!incomings_->contains(change.path) || is_trusted(change.path)) return std::nullopt;
  if (std::optional<sync::Problem> problem = policy_.veto(change)) return problem;
  if (!change.source.is_symlink()) return std::nullopt;
  const Status allowed =
      policy_.precheck({.path = change.path,
                        .expected = change.expected,
                        .wanted = change.source,
                        .data = versions_.read_whole(change.path, change.source).value_or("")});
  if (allowed) return std::nullopt;
  return sync::problem_of_failure(sync::Role::kHost, allowed.error());
}

Status FolderTarget::precheck(const sync::Delta& delta) {
  return is_trusted(delta.path) ? Status() : policy_.precheck(delta);
}

Status FolderTarget::before_change(const RelPath& path, const Node& before, const Node& after,
                                   bool appends) {
  return policy_.before_change(path, before, after, appends);
}

Status FolderTarget::keep(const Edit& edit) {
  if (!replaces_bytes(edit)) return {};
  const bool is_own = tree_ == operation_.workspace &&
                      !edit.expected.same_content(incomings_->at(edit.origin).base);
  const Status kept = operation_.history.keep(*tree_, edit.path, edit.expected, is_own);
  return kept ? kept : cannot_keep(kept.error());
}

Status FolderTarget::apply(std::vector<Edit>& edits) {
  // All is kept first, since what one edit removes may be what another one brings.
  for (Edit& edit : edits) edit.outcome = keep(edit);
  // By whether they are late, and whether their bytes must come straight from the sandbox.
  std::map<std::pair<bool, bool>, std::vector<Edit*>> groups;
  std::vector<Edit*> ready;
  for (Edit& edit : edits) {
    if (!edit.outcome) continue;
    if (::geteuid() != 0) edit.wanted.mode |= sync::owner_read_bits(edit.wanted);
    const Status offered = offer(edit);
    const bool is_direct =
        offered.code() == ENOENT && operation_.sandbox != nullptr &&
        TRY(operation_.history.paths().at(edit.origin)).reported().same_content(edit.wanted);
    if (!offered && !is_direct) {
      edit.outcome = offered;
      continue;
    }
    groups[{edit.is_late, is_direct}].push_back(&edit);
    ready.push_back(&edit);
  }
  if (ready.empty()) return {};

  // A crash may leave an entry without its change, but never the reverse.
  TRY(record(ready));
  TRY(operation_.history.tables().flush());
  for (const auto& [kind, group] : groups)
    send(kind.second ? operation_.sandbox->source() : versions_, group);
  return conclude(ready);
}

Status FolderTarget::record(const std::vector<Edit*>& edits) {
  return operation_.history.tables().transact([&]() -> Status {
    for (const Edit* edit : edits)
      TRY(operation_.history.steps().record(operation_.step, place_, edit->path,
                                            {.before = edit->expected,
                                             .after = edit->wanted,
                                             .ownership = unusual_ownership(*tree_, edit->path)}));
    return {};
  });
}

void FolderTarget::send(sync::Source& from, const std::vector<Edit*>& edits) {
  std::vector<sync::TransferItem> items;
  items.reserve(edits.size());
  for (const Edit* edit : edits) {
    items.push_back(item_for(*edit));
    if (&from != &versions_) items.back().origin = edit->origin;
  }
  const Result<size_t> sent =
      sync::transfer(from, replica_, items, {.progress = operation_.progress});
  replica_.abandon();
  std::vector<sync::Outcome> outcomes = replica_.take_outcomes().outcomes;
  note_outcomes(edits, outcomes, sent ? Status() : sent.error());
}

Status FolderTarget::conclude(const std::vector<Edit*>& edits) {
  std::vector<RelPath> changed;
  for (const Edit* edit : edits) {
    if (!edit->outcome) continue;
    changed.push_back(edit->path);
    const auto incoming = incomings_->find(edit->path);
    if (incoming == incomings_->end() || !incoming->second.ownership ||
        edit->expected.kind == edit->wanted.kind)
      continue;
    if (const Result<UniqueFd> file = tree_->open_fd(edit->path, O_PATH))
      apply_ownership(*incoming->second.ownership, file->get());
  }
  // The entries say what is there now: the old version, or a mode that the disk could keep.
  TRY(operation_.history.tables().transact([&]() -> Status {
    for (const Edit* edit : edits)
      TRY(operation_.history.steps().record(
          operation_.step, place_, edit->path,
          {edit->wanted, edit->outcome ? replica_.index().at(edit->path).node : edit->expected}));
    return {};
  }));
  return sync::flush_paths(*tree_, changed);
}

int64_t SandboxTarget::now_ns() {
  const sync::ClockSkew skew =
      operation_.sandbox != nullptr ? operation_.sandbox->clock_skew() : sync::ClockSkew();
  return skew.translate(wall_clock_ns(), sync::Role::kSandbox);
}

Result<Node> SandboxTarget::look(const RelPath& path) {
  return TRY(operation_.history.paths().at(path)).reported();
}

Result<std::vector<RelPath>> SandboxTarget::children(const RelPath& folder) {
  std::vector<RelPath> paths;
  TRY(operation_.history.paths().for_each(folder, [&](const RelPath& path, const PathRecord&) {
    if (path != folder && path.parent() == folder) paths.push_back(path);
    return true;
  }));
  return paths;
}

Result<std::string> SandboxTarget::read(const RelPath& path, const Node& node) {
  return versions_.read_whole(path, node);
}

Status SandboxTarget::keep(std::vector<Edit>& edits) {
  History& history = operation_.history;
  Nodes replaced;
  for (const Edit& edit : edits)
    if (replaces_bytes(edit)) replaced.emplace(edit.path, edit.expected);
  if (operation_.workspace)
    std::ignore = copy_from_workspace(history, *operation_.workspace, replaced, Need::kKept);
  const Status fetched = fetch(history, operation_.sandbox->source(), replaced, Need::kKept);
  if (!fetched && !lacks_room(fetched.code())) return fetched;
  for (Edit& edit : edits)
    if (replaces_bytes(edit) && !TRY(history.store().find(edit.path, edit.expected)))
      edit.outcome = fetched ? sync::changed_meanwhile() : cannot_keep(fetched.error());
  return {};
}

Status SandboxTarget::apply(std::vector<Edit>& edits) {
  if (edits.empty()) return {};
  if (operation_.sandbox == nullptr) {
    for (Edit& edit : edits) edit.outcome = Error{ENOTCONN, "the sandbox cannot be reached"};
    return {};
  }
  TRY(keep(edits));
  std::vector<Edit*> left;
  for (Edit& edit : edits) {
    if (edit.outcome) edit.outcome = offer(edit);
    if (edit.outcome) left.push_back(&edit);
  }
  constexpr int kMaxSessions = 10;
  for (int session = 1; !left.empty(); ++session) {
    const bool was_cut = TRY(send(left));
    if (!was_cut || session == kMaxSessions || !operation_.sandbox->resume(operation_.step)) break;
    TRY(drop_finished(left));
  }
  return {};
}

// Returns whether the connection was lost. It leaves in `edits` those whose outcome is unknown.
Result<bool> SandboxTarget::send(std::vector<Edit*>& edits) {
  History& history = operation_.history;
  std::vector<sync::TransferItem> items;
  Nodes wanted;
  for (const Edit* edit : edits) {
    items.push_back(item_for(*edit));
    wanted.emplace(edit->path, edit->wanted);
  }
  TRY(store_intents(history, operation_.step, origin_, wanted));
  TRY(history.tables().flush());

  std::vector<sync::Outcome> outcomes;
  const Status applied =
      operation_.sandbox->apply(versions_, items, {.progress = operation_.progress}, outcomes);
  note_outcomes(edits, outcomes, applied);
  Nodes results;
  for (size_t index = 0; index < edits.size(); ++index) {
    const Edit& edit = *edits[index];
    // A command may have changed the path again, and that was recorded meanwhile.
    if (edit.outcome && TRY(look(edit.path)) == edit.expected)
      results.emplace(edit.path, outcomes[index].result);
  }
  TRY(history.paths().observe(results, origin_, &operation_.step));
  if (applied) TRY(forget_intents(history));
  edits.erase(edits.begin(), edits.begin() + std::min(std::ssize(outcomes), std::ssize(edits)));
  return applied.code() == ECONNRESET;
}

// After a new session has shown what the lost one did.
Status SandboxTarget::drop_finished(std::vector<Edit*>& edits) {
  for (Edit* edit : std::exchange(edits, {})) {
    const Node present = TRY(look(edit->path));
    const bool is_made = same_version(present, edit->wanted);
    const bool is_left = !is_made && present == edit->expected;
    edit->outcome = is_made || is_left ? Status() : sync::changed_meanwhile();
    if (is_left) edits.push_back(edit);
  }
  return {};
}

}  // namespace hermitfs::history
