// Remote mode: the mount shows the sandbox's workspace itself, and the host keeps only caches.

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "daemon/mount_mode.h"
#include "daemon/remote_history.h"
#include "daemon/write_behind_mode.h"
#include "policy/git_guard.h"
#include "remotefs/remote_tree.h"
#include "tree/pinned_tree.h"

namespace hermitfs {
namespace {

constexpr size_t kMaxLostWritesNamed = 10;

class RemoteMode final : public MountMode {
 public:
  RemoteMode(Link& link, const MountRequest& request, const Sandbox& sandbox)
      : link_(link), request_(request), sandbox_(sandbox), history_(link, request, sandbox) {}
  ~RemoteMode() override {
    if (tree_) tree_->observe(nullptr);
  }

  Status start(ProgressSink& user) override {
    const std::optional<RootInfo> root = link_.welcome().root;
    if (!root) return Error{ENOENT, "the remote folder vanished just now"};
    root_path_ = root->path;
    tree_ = RemoteTree::create(link_, sandbox_.cache_folder());
    if (!request_.trust_git)
      git_guard_ = GitGuard::create(*tree_, {root_path_, request_.mountpoint, request_.executable});
    TRY(refuse_mounting_over_root());
    TRY(behind_.start(*tree_, sandbox_, root->attr.id, user));
    return history_.start(user);
  }

  Result<Mount*> mount(MountOptions options) override {
    options.root_path = root_path_;
    options.observed = true;
    options.listener = history_.listener();
    Tree& tree = git_guard_ ? static_cast<Tree&>(*git_guard_) : *tree_;
    mount_ = TRY(Mount::create(tree, options));
    tree_->observe(&mount_->observer());
    return mount_.get();
  }

  // The agent orders the command after earlier requests, and reports its changes before its end.
  Result<int> run_command(const std::vector<std::string>& words, const RunCommand& run,
                          ProgressSink& caller) override {
    TRY(behind_.before_command(caller));
    const Result<uint64_t> connection = link_.connect();
    const Result<int> status =
        connection ? history_.record_command(words, [&] { return run(*connection); })
                   : connection.error();
    if (connection) mount_->catch_up();
    report_lost_writes(*tree_, caller);
    behind_.report(caller);
    return status;
  }

  Result<uint64_t> before_job(ProgressSink& caller) override {
    TRY(behind_.before_command(caller));
    const uint64_t connection = TRY(link_.connect());
    history_.begin_job();
    return connection;
  }

  void job_ended(std::vector<std::string> words, std::optional<int> status) override {
    history_.end_job(std::move(words), status);
  }

  Result<ctl::SyncResult> sync(const ctl::Sync& request, ProgressSink& caller) override {
    TRY(behind_.before_sync(request, caller));
    TRY(link_.call(msg::Barrier{}));
    mount_->catch_up();
    return with_lost_writes(TRY(history_.sync(caller)), caller);
  }

  Result<ctl::SyncResult> undo(const ctl::Undo& request, ProgressSink& caller) override {
    return shown_on_mount(history_.undo(request, caller));
  }

  Result<ctl::SyncResult> pull(const ctl::Pull& request, ProgressSink& caller) override {
    return with_lost_writes(TRY(history_.pull(request, caller)), caller);
  }

  Result<ctl::SyncResult> push(const ctl::Push& request, ProgressSink& caller) override {
    return shown_on_mount(history_.push(request, caller));
  }

  void close_steps(ProgressSink& caller) override { history_.close_steps(caller); }

  void add_status(nlohmann::json& report) const override {
    add_file_status(*tree_, git_guard_.get(), report);
    behind_.add_status(report);
    history_.add_status(report);
  }

  Result<bool> finish(ProgressSink& user) override {
    for (const std::string& text : tree_->damage()) user.notice(text);
    const bool lacks_changes = behind_.finish(user);
    history_.finish(user);
    return !report_lost_writes(*tree_, user) && !lacks_changes;
  }

 private:
  ctl::SyncResult with_lost_writes(ctl::SyncResult result, ProgressSink& caller) {
    if (report_lost_writes(*tree_, caller)) result.clean = false;
    if (behind_.report(caller)) result.clean = false;
    return result;
  }

  // After changes that were made in the sandbox, but not through the mount.
  Result<ctl::SyncResult> shown_on_mount(Result<ctl::SyncResult> result) {
    if (link_.connection() != 0 && link_.call(msg::Barrier{})) mount_->catch_up();
    return result;
  }

  // An SSH host may be this very machine. If its workspace overlaps the mountpoint, the agent would
  // read from the mount that it serves.
  Status refuse_mounting_over_root() {
    const std::string& mountpoint = request_.mountpoint;
    const bool below_root = folder_contains(root_path_, mountpoint);
    if (!below_root && !folder_contains(mountpoint, root_path_)) return {};
    std::string inside = below_root ? mountpoint.substr(root_path_.size()) : "";
    inside.erase(0, inside.find_first_not_of('/'));

    const auto here = PinnedTree::pin(below_root ? mountpoint : root_path_);
    if (!here) return {};
    const Result<Attr> ours = (*here)->stat({});
    const Result<Attr> theirs = tree_->stat(TRY(RelPath::parse(inside)));
    if (!ours || !theirs || ours->id.inode != theirs->id.inode ||
        ours->ctime_ns != theirs->ctime_ns)
      return {};
    return Error{EINVAL, fmt::format("the sandbox is this machine, and its workspace {} overlaps "
                                     "the mountpoint {}; choose a mountpoint outside it",
                                     printable(root_path_), printable(mountpoint))};
  }

  Link& link_;
  const MountRequest& request_;
  const Sandbox& sandbox_;
  RemoteHistory history_;
  std::string root_path_;  // in the sandbox
  std::unique_ptr<RemoteTree> tree_;
  WriteBehindMode behind_;
  std::unique_ptr<GitGuard> git_guard_;  // null with --trust-git
  std::unique_ptr<Mount> mount_;
};

}  // namespace

bool report_lost_writes(RemoteTree& tree, ProgressSink& user) {
  // A request that waited for a reconnect is answered ahead of these.
  std::ignore = tree.await_restart_checks();
  const std::vector<LostWrite> lost = tree.lost_writes();
  for (size_t i = 0; i < lost.size() && i < kMaxLostWritesNamed; ++i) user.notice(lost[i].text());
  if (lost.size() > kMaxLostWritesNamed)
    user.notice(
        fmt::format("{} files in all have lost a write; the mount's log names each", lost.size()));
  return !lost.empty();
}

void add_file_status(RemoteTree& tree, const GitGuard* git_guard, nlohmann::json& report) {
  report["damage"] = tree.damage();
  for (const LostWrite& lost : tree.lost_writes())
    report["lost_writes"].push_back(
        {{"path", printable(lost.path.str())}, {"reason", lost.reason}});
  if (git_guard == nullptr) return;
  for (const GitRefusal& refusal : git_guard->refusals())
    report["git_refusals"].push_back(
        {{"path", printable(refusal.path.str())}, {"key", refusal.key}, {"reason", refusal.why}});
}

std::unique_ptr<MountMode> create_remote_mode(Link& link, const MountRequest& request,
                                              const Sandbox& sandbox) {
  return std::make_unique<RemoteMode>(link, request, sandbox);
}

}  // namespace hermitfs
