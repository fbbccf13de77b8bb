#include "sync/inbound_policy.h"

#include <algorithm>

#include "base/text.h"
#include "policy/symlink_rule.h"

namespace hermitfs::sync {
namespace {

// Sync leaves free a twentieth of the host's disk, or this much if that is less.
constexpr uint64_t kSpareBytes = uint64_t{256} << 20;
constexpr uint64_t kSpareShare = 20;
// From this size on, space is checked before a file is fetched: by veto(), or for a large file
// by precheck(), once its holes are known.
constexpr uint64_t kCostlyToFetch = 1 << 20;
constexpr int kMaxLinksFollowed = 40;

Status enforce(const RelPath& path, const Verdict& verdict) {
  return verdict.comes_down() ? Status() : Error{kRefused, explain(path, verdict).reason()};
}

}  // namespace

std::optional<Problem> InboundPolicy::veto(const Change& change) const {
  if (is_temp_name(change.path.name()))
    return Problem{Problem::Topic::kHeld, "hermitfs keeps such names for its temporary files"};
  if (auto problem = check_rules(change.path, change.source)) return problem;
  if (change.expected.kind != change.source.kind)
    if (auto problem = check_rules(change.path, change.expected)) return problem;
  const auto check = [&]() -> Status {
    if (change.source.is_syncable() && change.expected.absent())
      TRY(check_not_side_file(change.path));
    if (change.source.size < kCostlyToFetch || change.source.size >= kLargeFile ||
        change.source.same_content(change.expected))
      return {};
    TRY(check_space(change.source.size));
    return change.expected.is_file() ? check_history_room(change.path) : Status();
  };
  const Status allowed = check();
  if (allowed) return std::nullopt;
  return problem_of_failure(Role::kHost, allowed.error());
}

Status InboundPolicy::precheck(const Delta& delta) {
  if (delta.wanted.absent() || delta.wanted.same_content(delta.expected)) return {};
  if (delta.wanted.is_symlink() && Digest::of(delta.data) == delta.wanted.digest)
    TRY(check_link(delta.path, delta.data));
  TRY(check_space(delta.new_bytes()));
  const bool is_replaced = delta.expected.is_file() && !delta.appends;
  return is_replaced && delta.wanted.size >= kLargeFile ? check_history_room(delta.path) : Status();
}

Status InboundPolicy::before_change(const RelPath& path, const Node& before, const Node& after,
                                    bool appends) {
  Rules::SandboxEdit edit = TRY(rules_.begin_sandbox_edit(path));
  if (recorder_ != nullptr) TRY(recorder_->keep(path, before, after, appends));
  edit_ = std::move(edit);
  return {};
}

void InboundPolicy::cancel() {
  if (recorder_ != nullptr) recorder_->cancel();
}

std::optional<Problem> InboundPolicy::check_rules(const RelPath& path, const Node& node) const {
  if (!node.is_syncable()) return std::nullopt;
  Verdict verdict = rules_.judge(path, Rules::type_of(node.file_mode()), git_folders());
  if (verdict.comes_down()) return std::nullopt;
  // An ordinary folder can have git's shape by chance, and its owner needs to hear why.
  if (verdict.reason == Reason::kVersionControl &&
      sync_state_.is_git_folder(explain(path, verdict).path))
    verdict.note = "it holds `HEAD`, with `objects` and `refs` or with `commondir`";
  return problem_of_verdict(path, verdict);
}

// A target inside the workspace may pass through one of the host's links, which may lead out of it.
Status InboundPolicy::check_link(RelPath link, std::string target) const {
  if (target.find('\0') != std::string::npos ||
      contained_target(link, target, host_.root_path()) != target)
    return leads_outside();
  for (int followed = 0; followed < kMaxLinksFollowed; ++followed) {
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

// An earlier, dangling link may continue through the new one, to anything below `place`.
Status InboundPolicy::check_destination(const RelPath& place) const {
  const std::optional<RelPath> escaping = sync_state_.find_escaping_link(place);
  if (!escaping) return {};
  return Error{kRefused, leads_outside().message + ", by way of " + printable(escaping->str())};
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

Status InboundPolicy::check_history_room(const RelPath& path) const {
  const Result<Attr> attr = host_.stat(path);
  return recorder_ != nullptr && attr ? recorder_->check_room(stored_size(*attr)) : Status();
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

Error leads_outside() { return {kRefused, "it is a link that could lead out of the workspace"}; }

}  // namespace hermitfs::sync
