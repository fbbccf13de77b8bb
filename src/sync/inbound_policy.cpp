#include "sync/inbound_policy.h"

#include <algorithm>

#include "base/text.h"
#include "policy/symlink_rule.h"

namespace hermitfs::sync {
namespace {

// Sync leaves free a twentieth of the host's disk, or this much if that is less.
constexpr uint64_t kSpareBytes = uint64_t{256} << 20;
constexpr uint64_t kSpareShare = 20;
// From this size on, room is checked before a file is fetched: here, or for a large file by
// admit(), once its holes are known.
constexpr uint64_t kCostlyToFetch = 1 << 20;
constexpr int kMostLinksFollowed = 40;

Rules::EntryType rule_kind(const Node& node) {
  if (node.is_folder()) return Rules::EntryType::kFolder;
  return node.is_symlink() ? Rules::EntryType::kSymlink : Rules::EntryType::kFile;
}

Status enforce(const RelPath& path, const Verdict& verdict) {
  return verdict.comes_down() ? Status() : Error{kRefused, explain(path, verdict).reason()};
}

Error leads_outside() { return {kRefused, "it is a link that could lead out of the workspace"}; }

Problem problem_with(Role role, const RelPath& path, const Node& node, const Rules& rules) {
  const auto left_out = [](std::string why) { return Problem{Problem::Topic::kLeftOut, why}; };
  switch (node.kind) {
    case Kind::kUnreadable:
      return {.topic = Problem::Topic::kFailed,
              .reason = os_error("it is unreadable " + place_of(role), node.error).message,
              .unsettling = true};
    case Kind::kBusyDatabase:
      return {.topic = Problem::Topic::kFailed,
              .reason = "the database is in the middle of a transaction " + place_of(role) +
                        "; it crosses once that is committed or rolled back",
              .unsettling = true};
    case Kind::kSideFile:
      return left_out("it is a side file of a database " + place_of(role));
    case Kind::kSpecial:
      return left_out("it is a FIFO, socket or device " + place_of(role));
    case Kind::kEscapingLink:
      return left_out(place_of(role) + ", " + leads_outside().message);
    case Kind::kTooLarge:
      return left_out("it is larger than 1 TiB " + place_of(role));
    default:
      const Verdict verdict = rules.judge(path, Rules::type_of(node.mode));
      return left_out(verdict.goes_up() ? "the sandbox withholds it"
                                        : explain(path, verdict).reason());
  }
}

}  // namespace

std::optional<Problem> InboundPolicy::objection(const Change& change) const {
  const auto check = [&]() -> Status {
    if (is_draft_name(change.path.name()))
      return Error{kRefused, "hermitfs keeps such names for its temporary files"};
    if (change.source.carried()) TRY(check_rules(change.path, change.source));
    if (change.expected.carried() && change.expected.kind != change.source.kind)
      TRY(check_rules(change.path, change.expected));
    if (change.source.carried() && change.expected.absent()) TRY(check_not_side_file(change.path));
    if (change.source.size < kCostlyToFetch || change.source.size >= kLargeFile ||
        change.source.same_content(change.expected))
      return {};
    TRY(check_space(change.source.size));
    return change.expected.is_file() ? check_undo_room(change.path) : Status();
  };
  const Status allowed = check();
  if (allowed) return std::nullopt;
  return problem_of_failure(Role::kHost, allowed.error());
}

Status InboundPolicy::admit(const Step& step) {
  if (step.wanted.absent() || step.wanted.same_content(step.expected)) return {};
  if (step.wanted.is_symlink() && Digest::of(step.data) == step.wanted.digest)
    TRY(check_link(step.path, step.data));
  TRY(check_space(step.new_bytes()));
  const bool is_replaced = step.expected.is_file() && !step.appends;
  return is_replaced && step.wanted.size >= kLargeFile ? check_undo_room(step.path) : Status();
}

Status InboundPolicy::keep(const RelPath& path, const Node& before, const Node& after,
                           bool appends) {
  return undo_ != nullptr ? undo_->keep(host_, path, before, after, appends) : Status();
}

void InboundPolicy::cancel() {
  if (undo_ != nullptr) undo_->cancel();
}

Status InboundPolicy::check_rules(const RelPath& path, const Node& node) const {
  const Verdict verdict = rules_.judge(path, rule_kind(node), git_folders());
  if (verdict.reason != Reason::kVersionControl) return enforce(path, verdict);
  // An ordinary folder can have git's shape by chance, and its owner needs to hear which.
  const RelPath folder = explain(path, verdict).path;
  if (!sync_state_.is_git_folder(folder)) return enforce(path, verdict);
  return Error{kRefused, (folder.is_root() ? "the workspace" : printable(folder.str())) +
                             " looks like git's metadata, which never comes to the host: it holds "
                             "`objects` with `refs`, or `HEAD` with `commondir`"};
}

// A target that stays inside may still pass through a link that the host has, which need not.
Status InboundPolicy::check_link(RelPath link, std::string target) const {
  if (target.find('\0') != std::string::npos ||
      contained_target(link, target, host_.root_path()) != target)
    return leads_outside();
  for (int followed = 0; followed < kMostLinksFollowed; ++followed) {
    TRY(enforce(link, rules_.judge_link(link, target, git_folders())));
    RelPath place = link.parent();
    Result<Attr> found = Attr();
    for (target += '/'; !target.empty() && !(found && found->is_symlink());) {
      const std::string name = target.substr(0, target.find('/'));
      target.erase(0, name.size() + 1);
      if (name.empty() || name == ".") continue;
      place = name == ".." ? place.parent() : TRY(place.child(name));
      found = host_.stat(place);
    }
    if (!found || !found->is_symlink()) return check_destination(place);
    const std::optional<std::string> next =
        contained_target(place, found->target, host_.root_path());
    if (!next) return leads_outside();
    link = place;
    target.insert(0, *next + '/');
  }
  return {};  // a loop leads nowhere
}

// A link that led nowhere when it came may go on through this one, to anything below `place`.
Status InboundPolicy::check_destination(const RelPath& place) const {
  const std::optional<RelPath> way_out = sync_state_.way_out_of(place);
  if (!way_out) return {};
  return Error{kRefused, leads_outside().message + ", by way of " + printable(way_out->str())};
}

// SQLite would play such a file into the host's database, which may be one that never crosses.
Status InboundPolicy::check_not_side_file(const RelPath& path) const {
  const std::optional<RelPath> database = database_of(path);
  if (!database) return {};
  const Result<Content> content = Content::open(host_, *database);
  if (!content || !content->is_database()) return {};
  return Error{kRefused,
               "it has the name of a side file of the database " + printable(database->str())};
}

Status InboundPolicy::check_undo_room(const RelPath& path) const {
  const Result<Attr> attr = host_.stat(path);
  return undo_ != nullptr && attr ? undo_->check_room(stored_size(*attr)) : Status();
}

Status InboundPolicy::check_space(uint64_t bytes) const {
  const Space space = TRY(host_.space());
  if (space.blocks == 0) return {};  // this filesystem does not say
  const uint64_t spare = std::min(kSpareBytes, space.blocks * space.block_size / kSpareShare);
  if (bytes + spare <= space.available_blocks * space.block_size) return {};
  return os_error("it would fill the disk", ENOSPC);
}

Rules::IsGitFolder InboundPolicy::git_folders() const {
  return [this](const RelPath& folder) { return sync_state_.is_git_folder(folder); };
}

std::string place_of(Role role) { return role == Role::kHost ? "on the host" : "in the sandbox"; }

Problem problem_of_failure(Role to, const Error& error) {
  if (error.code == kInUse)
    return {Problem::Topic::kFailed,
            place_of(to) + ", " + error.message + "; the other side's change waits until that ends",
            true};
  if (to == Role::kHost && (error.code == kRefused || error.code == EDQUOT))
    return {Problem::Topic::kHeld, error.message, error.code == EDQUOT};
  return {Problem::Topic::kFailed, "it was not stored " + place_of(to) + ": " + error.message,
          true};
}

std::optional<Problem> problem_of_uncarried(const SyncState::Line& line, const Rules& rules) {
  const auto& [path, row] = line;
  const Role role =
      row.now.host.stays() && !row.now.sandbox.is_obscured() ? Role::kHost : Role::kSandbox;
  if (!row.now[role].stays()) return std::nullopt;
  // Side files come and go with each connection, and their content crosses in the database.
  const Node& other = row.now[opposite(role)];
  if (row.now[role].kind == Kind::kSideFile && !other.carried()) return std::nullopt;
  return problem_with(role, path, row.now[role], rules);
}

}  // namespace hermitfs::sync
