#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "policy/workspace_rules.h"
#include "sync/baseline.h"
#include "sync/change_dispatcher.h"
#include "sync/checkpoint.h"
#include "sync/first_sync.h"
#include "sync/inbound_policy.h"
#include "sync/peer.h"
#include "sync/plan_recorder.h"
#include "sync/recorder.h"
#include "sync/replica.h"
#include "sync/wipe_guard.h"

namespace hermitfs::sync {

struct EngineOptions {
  std::shared_ptr<PinnedTree> host;
  // For this pair of trees alone. One engine at a time may have it.
  std::string state_folder;
  // Nothing comes down.
  bool read_only = false;
  // The sandbox's listing is refused once the SyncState would take more memory than this.
  uint64_t listing_limit = uint64_t{768} << 20;
  // Whether another caller is waiting for the engine. A pass then returns kPaused between two
  // pieces of a large file, and must be called again.
  std::function<bool()> should_pause;
};

// The lock that an Engine holds on its state folder. EBUSY if another one has it.
Result<UniqueFd> lock_state(const std::string& folder);

// Syncs a folder on the host with a Peer. A pass scans both sides, and then plans and applies
// changes in rounds until none is left. A pass that loses its connection starts again on the next.
// One thread at a time may use an object, except for the members that say otherwise.
class Engine {
 public:
  struct Barrier {
    // The sandbox's scan. kNone if it has just reported its changes by itself.
    ScanMode scan_mode = ScanMode::kFull;
    bool accept_deletes = false;
    OnProgress progress;  // is given running totals
    // For the end of a command: what mark() returned at its start. Large files that cannot be the
    // command's own work are then left to the background.
    std::optional<uint64_t> command_mark;

    ScanMode rescan() const { return command_mark ? ScanMode::kCommand : ScanMode::kBarrier; }
  };

  static Result<std::unique_ptr<Engine>> open(EngineOptions options, Peer& peer,
                                              Recorder& recorder);

  // For the next first sync alone. A root that is replaced later is left alone.
  void set_first_sync(FirstSync first_sync);

  // The background's work, after the first barrier. watch_host() needs no link. Call both when the
  // Peer has something, when fd() is readable, and at due().
  Status watch_host(ScanMode scan_mode = ScanMode::kBackground);
  Status run_background();
  int fd() const { return host_.index().fd(); }
  DueTime due() const;
  bool needs_push() const { return needs_push_; }

  // Sends the host's changes. It waits for their outcomes only if another round may be needed.
  Status push();
  // As push(), but always waits for the outcomes.
  Status push_and_wait();
  // Returns once both sides agree, as far as they can. Only a barrier deletes files that the host
  // supplied.
  Status run_barrier(Barrier barrier);
  // Returns once the baseline and its files are on both disks. It is the last pass of an object.
  Status finish();

  // For an undo, in engine_undo.cpp.
  // Makes changes in the sandbox that the next pass takes for the sandbox's own.
  Status apply_to_sandbox(Source& from, std::vector<TransferItem>& items,
                          const TransferOptions& options, std::vector<Outcome>& outcomes);
  // The paths whose deletion the wipe guard holds.
  std::set<RelPath> held_deletions() const;
  // Has the next pass send the host's files at those paths to the sandbox again.
  void give_back(const std::set<RelPath>& held);
  // The host has again what it had before it accepted the sandbox's changes from these `bases`.
  Status hold_again(const std::map<RelPath, Node>& bases);

  const Rules& rules() const { return rules_; }
  const PathState& state_of(const RelPath& path) const { return sync_state_.at(path); }
  // The host's files at and below `folder` whose content the sandbox has refused to take.
  std::set<RelPath> refused_within(const RelPath& folder) const;
  // The host's FIFOs, sockets and links that lead outside, there. Sync never sends them.
  std::vector<RelPath> specials_within(const RelPath& folder) const;
  ClockSkew clock_skew() { return dispatcher_.clock_skew(); }
  WipeGuard& wipe_guard() { return wipe_guard_; }
  uint64_t mark() const { return large_updates_; }
  // `listener` is told of every row at once, again after a change of rules, and of each row that
  // has changed when a plan has considered it. `held` says that it stays in the sandbox alone.
  using RowListener = std::function<void(const Rules& rules, const Row& row, bool held)>;
  void on_planned(RowListener listener);

  // These three are thread-safe.
  Problems& problems() { return problems_; }
  size_t pending() const { return pending_; }
  size_t unwatched() const { return unwatched_; }  // of the host's folders

 private:
  enum class Pass { kBackground, kPush, kBarrier };
  // What a round leaves to do.
  enum class Next {
    kNothing,
    kOutcomes,  // only the outcomes of what was sent are missing
    kAnotherRound,
    kRestOfPlan,
  };

  Engine(EngineOptions options, Peer& peer, std::unique_ptr<WorkspaceRules> rule_source,
         Rules rules, Recorder& recorder);

  Status open_baseline();
  Status run(const std::function<Status()>& pass);
  void abandon_transfers();
  void update_counters();
  Status seed(const OnProgress& progress);  // in engine_seed.cpp
  Status scan_and_open(ScanMode scan_mode);
  Status scan_host(ScanMode scan_mode);
  void set_rules(Rules rules);
  Status open_session();
  Status forget_sandbox();
  Status recover(const Both<std::string>& boots);
  Status read_reports(Role role);
  Status record_report(Role role, Report report);
  void record_update(Role role, Update update);
  Status save();

  // Planning and applying, in engine_rounds.cpp.
  Status run_rounds(Pass pass, const Barrier& barrier);
  Status rehash_stale(ScanMode scan_mode);
  Result<Plan> make_plan(const PlanOptions& plan_options);
  PlanOptions plan_options(Pass pass, const Barrier& barrier, size_t limit = SIZE_MAX) const;
  std::optional<Problem> veto(const Change& change, const Barrier& barrier) const;
  Result<Next> execute(Plan plan, Pass pass, const Barrier& barrier, bool last_round);
  Result<bool> send(Role to, std::vector<Change> changes, const OnProgress& progress);
  Status apply_to_host(std::vector<Change> changes, const OnProgress& progress);
  void tell_listener(const Plan& plan);
  Status report_unfinished();
  bool may_remove(const Rows& removals, bool accepted);

  const EngineOptions options_;
  Peer& peer_;
  UniqueFd state_lock_;
  std::unique_ptr<WorkspaceRules> rule_source_;
  bool knows_root_ = false;  // whether it is the sandbox's home
  Rules rules_;
  SyncState sync_state_;
  std::optional<Baseline> baseline_;
  Recorder& history_;
  Problems problems_;
  InboundPolicy inbound_;
  Replica host_;
  WipeGuard wipe_guard_;
  ChangeDispatcher dispatcher_;
  PlanRecorder plan_recorder_;
  std::optional<Checkpointer> checkpointer_;  // like the baseline, never empty after open()
  RowListener on_planned_;
  bool must_tell_all_ = false;  // on_planned_ knows the rows by other rules

  std::string identity_;  // of the pair of roots that the baseline belongs to
  FirstSync first_sync_;
  bool lost_baseline_ = false;  // to damage
  // Only the baseline's intents tell what was sent: by a killed daemon, or by a seed that was cut.
  bool must_infer_intents_ = false;
  Both<std::string> boots_;
  bool has_old_digests_ = false;  // see renew_digests()
  // The sandbox's large files, each with the value of mark() after it was last reported.
  std::map<RelPath, uint64_t> large_files_;
  uint64_t large_updates_ = 0;
  // Rules that differ from those in force, and from when on the background may adopt them.
  std::optional<std::pair<RuleSet, Clock::time_point>> new_rules_;
  bool needs_push_ = true;  // the sandbox may lack something of the host's
  bool must_plan_ = true;
  size_t stuck_ = 0;  // dirty rows that only the user can resolve
  std::atomic<size_t> pending_ = 0;
  std::atomic<size_t> unwatched_ = 0;
};

}  // namespace hermitfs::sync
