#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "base/progress_sink.h"
#include "git/sandbox_repository.h"
#include "policy/workspace_rules.h"

namespace hermitfs::git {

// The most that one fetch takes from the sandbox, and that the store grows to unasked.
inline constexpr uint64_t kMaxFetchSize = uint64_t{4} << 30;

struct BridgeOptions {
  std::string state_folder;  // the sandbox's
  std::string sandbox_id;
  std::string mountpoint;
  std::string workspace;  // on the host; empty for none
  bool mirror = false;
  bool seeded = false;  // this mount copied the workspace to a remote sandbox
  bool read_only = false;
  mode_t umask = 077;  // the user's
};

struct BridgeStatus {
  bool built = false;                // hermitfs made the sandbox's repository
  bool exists = false;               // the sandbox has one
  std::string branch;                // printable, like the rest; empty if HEAD is detached
  std::vector<std::string> waiting;  // branches with commits that have not come home
  std::string problem;
};

struct PullRequest {
  std::vector<RelPath> accepted;  // held paths that the user has named
  bool dry_run = false;
  // Brings the sandbox's files at these paths, and at those accepted, to the workspace. False if
  // that leaves something for the user to settle.
  std::function<Result<bool>(const std::vector<RelPath>& paths)> bring_files;
};

struct PullOutcome {
  bool moved = true;   // or there was no need to
  std::string output;  // for stdout
};

// Joins the host's repository and the sandbox's for the life of one mount. Every commit passes
// through the Store. Make it before the Link is opened, and close the Link before destroying it.
// After start(), any thread may call it.
class Bridge {
 public:
  explicit Bridge(Link& link);

  // Gives the sandbox its repository if it needs one. The mount works without, so a failure is a
  // notice and a problem in status(). Only an interruption is returned.
  Status start(BridgeOptions options, ProgressSink& user);
  // Lets a mirror's sandbox follow the host's HEAD. While that is unchanged it costs a few stats.
  void before_command(ProgressSink& caller);
  // Keeps the last commits, and says which have not come home.
  void finish(ProgressSink& user);
  // Brings the store up to date, as the background does a moment after each commit.
  Status keep_now();
  // It never waits for the sandbox.
  BridgeStatus status() const;

  // `pull --commits`.
  Result<PullOutcome> pull(const PullRequest& request, ProgressSink& caller);

  // For git-remote-hermitfs.
  Result<GitRefs> list(const ctl::ListGitRefs& request);
  Status fetch(const ctl::FetchGitRefs& request);
  // Returns the files that it changed in a remote sandbox, and that the workspace has alike.
  Result<std::vector<RelPath>> push(const ctl::PushGitRef& request);

 private:
  enum class Task { kBuild, kKeep, kFollow };

  Result<Store> open_store() const { return Store::open(Store::path_in(options_.state_folder)); }
  Result<Rules> rules() const { return rules_ ? rules_->current_on_host() : Rules(); }
  Result<Exclusions> exclusions() const;
  Repository callers_repository(const std::string& git_dir) const;

  // bridge_setup.cpp
  Status set_up(const GitRefs& found, ProgressSink& user);
  Status build(ProgressSink& user);
  Status restore_own_repository(ProgressSink& user);
  Status publish(Store& store, const Exclusions& excluded, const Checkout& checkout,
                 ProgressSink& user);
  Status fill_from_host(Store& store, const Exclusions& excluded, ProgressSink& user);
  std::string sandbox_config(const std::string& object_format, bool partial) const;
  Status send_history(Store& store);

  // bridge_commits.cpp
  Status keep(Store& store, uint64_t limit);
  Status follow_host();
  Status send_update(Store& store, const Repository& source, const Id& commit, Depth depth,
                     SandboxRepository::Update update);
  Status move_host_branch(Store& store, const Head& head, const Id& to, const PullRequest& request);
  std::vector<RelPath> clean_changes(const Id& from, const Id& to) const;
  std::string tracking_ref(const std::string& ref) const;

  // bridge.cpp
  void watch_refs();
  void read_refs();
  void note_refs(const GitRefs& refs);
  Status keep_unasked();
  void follow_if_host_moved(ProgressSink* caller);
  std::string stamp_of_host_head() const;
  void work_in_background(const std::stop_token& stop);
  // Returns whether the problem is a new one.
  bool record(Task task, const Status& outcome);

  Link& link_;
  // Constant once start() has returned.
  BridgeOptions options_;
  std::optional<Workspace> workspace_;  // if it is in a repository
  mutable std::optional<WorkspaceRules> rules_;
  bool built_ = false;

  mutable Mutex mutex_;  // never held while git runs
  std::condition_variable changed_;
  bool watching_ GUARDED_BY(mutex_) = false;
  bool exists_ GUARDED_BY(mutex_) = false;
  Tips tips_ GUARDED_BY(mutex_);  // as the agent last reported them
  bool unkept_ GUARDED_BY(mutex_) = false;
  std::string followed_stamp_ GUARDED_BY(mutex_);
  std::map<Task, std::string> problems_ GUARDED_BY(mutex_);

  std::jthread background_;
};

}  // namespace hermitfs::git
