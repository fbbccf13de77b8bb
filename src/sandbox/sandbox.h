#pragma once

// A sandbox as a mount uses it:
//
//   auto sandbox = TRY(Sandbox::acquire(settings, mountpoint, notify));
//   Link link(sandbox->link_options());
//   TRY(link.open());
//   TRY(sandbox->prepare(link, history_quota, user));
//   ... serve; mark_used() on use, and save_work() at save_time() and at unmount ...

#include <memory>
#include <optional>
#include <string>

#include "backends/backend.h"
#include "base/mutex.h"
#include "base/progress_sink.h"
#include "policy/rules.h"
#include "sandbox/locks.h"
#include "sandbox/registry.h"
#include "sandbox/restoration.h"
#include "sync/first_sync.h"

namespace hermitfs {

// Where a sandbox's first files come from, other than the workspace.
struct SandboxStart {
  std::string restore;        // a name for find_history(); empty for none
  std::optional<bool> adopt;  // whether a mirror takes the files that the sandbox has
};

// Its waits end early in an InterruptScope. After prepare(), any thread may use it.
class Sandbox {
 public:
  // Finds or makes the sandbox, which can take minutes. It counts as mounted at `mountpoint`, an
  // absolute path, until this object or its process ends. It starts no thread. `notify` is called
  // from acquire() and prepare() only.
  static Result<std::unique_ptr<Sandbox>> acquire(const Settings& settings,
                                                  const std::string& mountpoint, Notify notify,
                                                  SandboxStart start = {});
  ~Sandbox();

  Backend& backend() { return *backend_; }
  // As given, with the rest taken from the sandbox's record.
  const Settings& settings() const { return backend_->settings(); }
  // Letters, digits and underscores; the same until the sandbox is recreated.
  const std::string& id() const { return record_.id; }
  const SandboxRecord& record() const { return record_; }
  // This sandbox's own, on the host. They exist, and are removed with it.
  const std::string& state_folder() const { return state_folder_; }
  const std::string& cache_folder() const { return cache_folder_; }

  // Only the first dial may ask the user anything. The Link must not outlive this object.
  LinkOptions link_options() { return backend_->link_options(record_, mountpoint_); }
  // Leaves the root existing and pinned: seeded in remote mode, and ready for the first sync in
  // mirror mode. It also sends the agent workspace.
  Status prepare(Link& link, uint64_t history_quota, ProgressSink& user);

  // Whether the root is new with this mount, and was seeded from its workspace.
  bool was_just_seeded() const {
    return record_.root_id != earlier_root_ && record_.seeded_from == *settings().workspace;
  }
  // Whether prepare() may replace or change the history, which must not be opened before then.
  bool changes_history() const { return origin_.has_value() || start_.adopt == true; }
  // For a mirror, after prepare() and before its history is opened.
  Result<sync::FirstSync> plan_first_sync() const;
  // After the mode has started, or has failed to with `outcome`.
  Status note_start(const Status& outcome);
  // Whether its time is up, and the provider confirms that the machine is deleted.
  bool has_run_out() const;

  // kEnding makes `mount`, `recreate` and `prune` wait for this mount instead of failing as busy.
  void set_stage(MountStage stage);
  // Updates the time of last use, which `prune` goes by. Cheap enough for every command.
  void mark_used();

  // When the provider deletes the machine, if it does.
  std::optional<WallTime> expiry() const;
  // When save_work() is due, shortly before that; nothing if there is no need.
  std::optional<WallTime> save_time() const;
  // For a sandbox that expires, saves what only it has and returns the archive's path.
  // Empty if there is nothing to save, and at once for any other sandbox.
  Result<std::string> save_work(Link& link);

 private:
  class Preparation;

  Sandbox(Registry registry, std::string mountpoint, Notify notify, SandboxStart start)
      : registry_(std::move(registry)),
        mountpoint_(std::move(mountpoint)),
        notify_(std::move(notify)),
        start_(std::move(start)) {}

  Status open(const Settings& asked);
  Status provision(const Settings& asked, const SandboxLock& lock);
  Result<bool> cancel_failed_creation(const Settings& asked, const LockedRecord& locked);
  Result<Settings> follow_record(const Settings& asked);
  Status mention_same_names(const Settings& asked);
  Status mention_other_mirrors();
  Status choose_origin();
  Status forget_dead(const Error& proof);
  Status drop_unused_record();
  void touch() REQUIRES(mutex_);

  Mutex mutex_;
  Registry registry_;  // guarded by mutex_ once prepare() has returned
  Clock::time_point touched_ GUARDED_BY(mutex_) = Clock::now();
  const std::string mountpoint_;
  const Notify notify_;
  const SandboxStart start_;
  std::optional<RestoreOrigin> origin_;
  SandboxRecord record_;                // constant once prepare() has returned
  std::optional<FileId> earlier_root_;  // as an earlier mount served it
  std::string state_folder_;
  std::string cache_folder_;
  std::unique_ptr<Backend> backend_;
  std::optional<MountMarker> marker_;
};

// The paths that a sandbox's seed left on the host. Empty if there was no seed.
std::vector<LeftOut> load_seed_exclusions(const std::string& state_folder);

}  // namespace hermitfs
