// Bridge: moving commits, in either direction.

#include <fmt/format.h>

#include <algorithm>

#include "base/process.h"
#include "base/text.h"
#include "git/bridge.h"
#include "git/fast_forward.h"
#include "git/inbound.h"

namespace hermitfs::git {
namespace {

constexpr size_t kMaxBranchesPulled = 200;

std::string ref_of(const Head& head) { return head.branch.empty() ? "HEAD" : head.branch; }

// Whether the repository reaches all of `commit` from `tip`.
bool is_within(const Repository& repository, const Id& commit, const Id& tip) {
  return commit.empty() || (!tip.empty() && repository.is_ancestor(commit, tip));
}

}  // namespace

Repository Bridge::callers_repository(const std::string& git_dir) const {
  return {.git_dir = git_dir, .umask = options_.umask};
}

Status Bridge::keep(Store& store, uint64_t limit) {
  if (!find_program("git")) return Error{ENOENT, "git is not installed on this machine"};
  if (workspace_ && store.state.workspace.empty()) store.state.workspace = workspace_->path;
  TRY(SandboxRepository(link_, store).fetch(limit));
  record(Task::kKeep, {});
  return {};
}

// The store's tips must be the sandbox's. `update` lacks what this function works out.
Status Bridge::send_update(Store& store, const Repository& source, const Id& commit, Depth depth,
                           SandboxRepository::Update update) {
  update.from = store.tips.id_of(update.ref);
  update.head = store.tips.id_of("HEAD");
  const bool checks_out = update.kind != SandboxRepository::Update::Kind::kRefOnly;
  if (!commit.empty()) {
    const Exclusions excluded = TRY(exclusions());
    const Ids known = TRY(store.repository().rev_list({}, store.tips.all_ids()));
    update.shipment = TRY(pack_commits(store, source, commit, depth, known, excluded));
    if (update.to.empty()) update.to = update.shipment.tip;
    if (checks_out) update.checkout = TRY(plan_checkout(store, update.to, excluded));
    TRY(store.save());
  }
  TRY(SandboxRepository(link_, store).update(update));

  if (checks_out) store.tips.branch = update.ref == "HEAD" ? "" : update.ref;
  if (checks_out) store.tips.ids["HEAD"] = update.to;
  if (update.to.empty())
    store.tips.ids.erase(update.ref);
  else
    store.tips.ids[update.ref] = update.to;
  return store.save();
}

Status Bridge::follow_host() {
  Store store = TRY(open_store());
  const Repository& host = workspace_->repository;
  const Head head = TRY(host.head());
  if (head.commit.empty() || head == store.state.followed) return {};
  Lock lock(mutex_);
  const bool is_kept = tips_ == store.tips;
  lock.unlock();
  if (!is_kept) TRY(keep(store, kMaxFetchSize));

  const Tips& tips = store.tips;
  const auto has_none_of_its_own = [&](const Id& tip) {
    return std::ranges::count(store.state.sent, tip) > 0 ||
           store.to_host(tip) == store.state.followed.commit ||
           is_within(host, store.to_host(tip), head.commit);
  };
  // A sandbox that has changed to a branch of its own stays there.
  if (tips.branch != head.branch && tips.branch != store.state.followed.branch) return {};
  const Id current = tips.id_of("HEAD");
  if (tips.branch != head.branch || current != store.to_sandbox(head.commit)) {
    if (!has_none_of_its_own(current) || !has_none_of_its_own(tips.id_of(ref_of(head)))) return {};
    // After a rebase or a change of branch, the commits before the tip are history.
    const bool is_next = !current.empty() && host.is_ancestor(store.to_host(current), head.commit);
    TRY(send_update(store, host, head.commit,
                    is_next || store.state.history ? Depth::kAll : Depth::kTipOnly,
                    {.kind = SandboxRepository::Update::Kind::kIndex, .ref = ref_of(head)}));
  } else {
    store.pair(head.commit, current);
  }
  store.state.followed = head;
  return store.save();
}

std::string Bridge::tracking_ref(const std::string& ref) const {
  return fmt::format("hermitfs/{}/{}", options_.sandbox_id,
                     ref == "HEAD" ? "detached" : ref.substr(kBranchPrefix.size()));
}

Status Bridge::move_host_branch(Store& store, const Head& head, const Id& to,
                                const PullRequest& request) {
  if (!is_within(workspace_->repository, head.commit, to))
    return Error{EEXIST, "it has commits of its own; merge the sandbox's, or rebase them"};
  FastForward forward(*workspace_, store, TRY(rules()), head.commit, to, request.accepted);
  TRY(forward.check(options_.mountpoint));
  if (request.dry_run) return {};
  // The sandbox's files belong to another commit then, and a mirror's workspace has them already.
  if (!options_.mirror && store.to_host(store.tips.id_of("HEAD")) != to) return forward.check_out();
  const bool all_came = TRY(request.bring_files(forward.free_paths()));
  if (!all_came)
    return Error{EAGAIN, "not all of their files could come; settle that, and try again"};
  return forward.move_index();
}

Result<PullOutcome> Bridge::pull(const PullRequest& request, ProgressSink& caller) {
  if (options_.workspace.empty())
    return Error{EINVAL,
                 "this mount has no --workspace to bring commits to; in a repository, run `git "
                 "fetch hermitfs::MOUNTPOINT BRANCH`"};
  if (!workspace_)
    return Error{EINVAL,
                 printable(options_.workspace) +
                     " was in no git repository that hermitfs could read when it was mounted"};
  const Repository& host = workspace_->repository;
  Store store = TRY(open_store());
  TRY(keep(store, kMaxFetchSize));
  const Head head = TRY(host.head());
  const std::string own = ref_of(head);

  std::vector<std::string> refs = TRY(refs_not_home(store, host, store.tips));
  std::erase_if(refs, [&](const std::string& ref) {
    return ref == own || (ref != "HEAD" && !ref.starts_with(kBranchPrefix));
  });
  refs.resize(std::min(refs.size(), kMaxBranchesPulled));
  const Id tip = head.branch.empty() && !store.tips.branch.empty() ? Id() : store.tips.id_of(own);
  // A tip that came from the host is not news, even if the host has left it since.
  if (!tip.empty() && !is_within(host, store.to_host(tip), head.commit) &&
      std::ranges::count(store.state.sent, tip) == 0)
    refs.insert(refs.begin(), own);

  PullOutcome outcome;
  for (const std::string& ref : refs) {
    const Id id = TRY(copy_commits(store, host, store.tips.id_of(ref)));
    const std::string tracking = "refs/remotes/" + tracking_ref(ref);
    const std::string where = printable(tracking_ref(ref));
    if (!request.dry_run) TRY(host.run({"update-ref", "--create-reflog", tracking, id}));
    if (ref != own) {
      outcome.output += fmt::format("{}: {} {}\n", short_name(ref),
                                    request.dry_run ? "would be fetched to" : "fetched to", where);
      continue;
    }
    if (const Status moved = move_host_branch(store, head, id, request); !moved) {
      if (moved.code() == EINTR) return moved.error();
      caller.notice(fmt::format("the sandbox's commits {} in {}. {} stays where it is, since {}",
                                request.dry_run ? "would be" : "are", where, short_name(own),
                                moved.error().message));
      outcome.moved = false;
      continue;
    }
    if (!request.dry_run) TRY(host.run({"update-ref", "-d", tracking}));
    const size_t count =
        TRY(host.rev_list({}, head.commit.empty() ? Ids{id} : Ids{id, '^' + head.commit})).size();
    outcome.output += fmt::format("{}: {} {}, to {}\n", short_name(own),
                                  request.dry_run ? "would move by" : "moved by",
                                  count_of(count, "commit"), id.substr(0, 12));
  }

  const std::string& there = store.tips.branch;
  if (const Id at = store.to_host(store.tips.id_of(there));
      there != head.branch && !is_within(host, at, head.commit) && is_within(host, head.commit, at))
    caller.notice(fmt::format(
        "the sandbox is on {0}, and the host is not. To check its commits out, run `git switch "
        "{1}{2}`, and then this command again",
        short_name(there), host.run({"rev-parse", "-q", "--verify", there}) ? "" : "-c ",
        printable(shell_quote(there.substr(kBranchPrefix.size())))));
  else if (refs.empty())
    caller.notice("the sandbox has no new commits");
  return outcome;
}

Result<GitRefs> Bridge::list(const ctl::ListGitRefs& request) {
  Store store = TRY(open_store());
  if (store.state.prefix.empty() || request.for_push)
    return offer_refs(store, TRY(SandboxRepository(link_, store).list()), nullptr);
  TRY(keep(store, kMaxFetchSize));
  const Repository target = callers_repository(request.git_dir);
  return offer_refs(store, store.tips, &target);
}

Status Bridge::fetch(const ctl::FetchGitRefs& request) {
  Store store = TRY(open_store());
  if (store.state.prefix.empty()) TRY(keep(store, kMaxFetchSize));
  return copy_offered(store, callers_repository(request.git_dir), request.refs);
}

// Nothing unless `to` is the host's HEAD. Paths with uncommitted changes are left out.
std::vector<RelPath> Bridge::clean_changes(const Id& from, const Id& to) const {
  std::vector<RelPath> paths;
  if (!workspace_ || workspace_->repository.head().value_or({}).commit != to) return paths;
  const auto differing = [&](const std::string& command, const Ids& commits) {
    std::vector<std::string> words = {command, "-r", "-z", "--name-only", "--relative"};
    words.insert(words.end(), commits.begin(), commits.end());
    return split_records(workspace_->from_inside().run(words).value_or({}), '\0');
  };
  const std::vector<std::string> listed = differing("diff-index", {to});
  const std::set<std::string> dirty(listed.begin(), listed.end());
  for (const std::string& name : differing("diff-tree", {from, to}))
    if (Result<RelPath> path = RelPath::parse(name); path && !dirty.contains(name))
      paths.push_back(std::move(*path));
  return paths;
}

Result<std::vector<RelPath>> Bridge::push(const ctl::PushGitRef& request) {
  using Update = SandboxRepository::Update;
  if (options_.read_only) return Error{EROFS, "the mount is read-only"};
  const std::string& ref = request.listed.name;
  if (!is_ref_name(ref) || (!ref.starts_with(kBranchPrefix) && !ref.starts_with("refs/tags/")))
    return Error{EINVAL, "only branches and tags can be pushed"};
  Store store = TRY(open_store());
  TRY(keep(store, kMaxFetchSize));
  if (store.to_host(store.tips.id_of(ref)) != request.listed.id)
    return Error{EAGAIN, "fetch first"};

  const Repository source = callers_repository(request.git_dir);
  Update update{.ref = ref};
  if (ref == store.tips.branch) {
    if (request.source.empty()) return Error{EBUSY, "it is checked out in the sandbox"};
    update.kind = options_.mirror ? Update::Kind::kIndex : Update::Kind::kFiles;
  }
  if (request.source.empty()) {
    TRY(send_update(store, source, {}, Depth::kAll, update));
    return std::vector<RelPath>();
  }

  const Ids ids = TRY(source.resolve({request.source, request.source + "^{commit}"}));
  if (ids[1].empty()) return Error{EINVAL, "only commits can be pushed"};
  // A mirror's files are the workspace's, so its index must not run ahead of the host's.
  if (update.kind == Update::Kind::kIndex && workspace_ &&
      !is_within(workspace_->repository, ids[1], TRY(workspace_->repository.head()).commit))
    return Error{EBUSY, "it is checked out in the sandbox, whose files follow the host's HEAD"};
  // A subfolder's commit has another id there, so the tag goes up as a lightweight one.
  if (ids[0] != ids[1] && !ref.starts_with(kBranchPrefix) && store.state.prefix.empty()) {
    update.to = ids[0];
    Update tag;
    tag.shipment.packs = {TRY(pack_objects(store, source, {ids[0]}))};
    TRY(SandboxRepository(link_, store).update(tag));
  }
  TRY(send_update(store, source, ids[1], Depth::kAll, update));
  if (update.kind != Update::Kind::kFiles) return std::vector<RelPath>();
  return clean_changes(request.listed.id, ids[1]);
}

}  // namespace hermitfs::git
