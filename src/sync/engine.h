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
#include "sync/inbound_policy.h"
#include "sync/peer.h"
#include "sync/plan_recorder.h"
#include "sync/replica.h"
#include "sync/undo_log.h"
#include "sync/wipe_guard.h"

namespace hermitfs::sync {

struct EngineOptions {
  std::shared_ptr<PinnedTree> host;
  // For this pair of trees alone. One engine at a time may have it.
  std::string state_folder;
  bool root_is_home = false;
  // A copy of the sandbox: nothing goes up, and there is no undo.
  bool one_way = false;
  // Nothing comes down.
  bool read_only = false;
  uint64_t undo_quota = 0;
  // The sandbox's listing is refused once the SyncState would weigh more.
  uint64_t listing_limit = uint64_t{768} << 20;
  // Whether somebody waits for the engine. A pass then stops between the pieces of a large file,
  // with kPaused, and is to be called again.
  std::function<bool()> is_wanted;
};

// One pass is: learn what both sides have, then plan and carry out until nothing is left to do. A
// pass that loses its connection starts again on the next. One thread at a time may use an object,
// but for the members that say otherwise.
class Engine {
 public:
  struct Barrier {
    // How hard the sandbox is to look. kNone if it has just announced its changes by itself.
    Depth depth = Depth::kThorough;
    bool accept_deletes = false;
    Meter meter;  // told the totals so far
    // At the end of a command: what mark() gave at its start. The barrier then leaves to the
    // background the large files that cannot be the command's own work.
    std::optional<uint64_t> command_mark;
  };

  static Result<std::unique_ptr<Engine>> open(EngineOptions options, Peer& peer);

  // For an engine that was opened before this was known. It holds from the next barrier on.
  void set_root_is_home(bool is_home);

  // The background's work, in two parts, of which the first needs no link. They are called for when
  // the Peer says so, when fd() is readable, and at due().
  Status watch_host(Depth depth = Depth::kQuiet);
  Status flow();
  int fd() const { return host_.index().fd(); }
  std::optional<Clock::time_point> due() const;
  bool has_host_news() const { return host_news_; }

  // Sends the host's changes. It waits for their outcome only where that is in doubt.
  Status push();
  // As push(), and always waits.
  Status deliver();
  // Returns once both sides agree, as far as they can. Only here does the host lose files that it
  // supplied.
  Status settle(Barrier barrier);
  // Returns once all that was agreed on is on both disks. It is the last pass of an object.
  Status finish();
  // Tells on_pull()'s listener what settle() would do. It changes neither side, and is the last use
  // of an object.
  Status preview(bool accept_deletes);
  // Returns how many paths it gave back. deliver() then takes them to the sandbox.
  Result<size_t> undo();

  UndoLog& undo_log() { return *undo_log_; }
  const WipeGuard& wipe_guard() const { return wipe_guard_; }
  uint64_t mark() const { return large_findings_; }
  // Hears of each change to the host just before it is tried.
  void on_pull(std::function<void(const Change&)> listener) { on_pull_ = std::move(listener); }

  // These three are for any thread.
  Problems& problems() { return problems_; }
  size_t pending() const { return pending_; }
  size_t undo_depth() const { return undo_depth_; }

 private:
  enum class Pass { kFlow, kPush, kBarrier };
  // What a round leaves to do.
  enum class Next {
    kNothing,
    kOutcomes,  // to book them; what was sent needs no more
    kAnotherRound,
    kRestOfPlan,
  };

  Engine(EngineOptions options, Peer& peer, std::unique_ptr<WorkspaceRules> rule_source,
         Rules rules, std::unique_ptr<UndoLog> undo_log);

  Status open_baseline();
  Status run(const std::function<Status()>& pass);
  void drop_unfinished();
  void publish();
  Status seed_while_scanning(const Barrier& barrier);
  Status look_at_host(Depth depth);
  Status open_session();
  Status forget_sandbox();
  Status recover(const Both<std::string>& boots);
  Status absorb(Role role);
  Status take_in(Role role, Report report);
  void take_in(Role role, Finding finding);
  Status rounds(Pass pass, const Barrier& barrier);
  Status resolve_doubts(Depth depth);
  Result<Plan> make_plan(const Policy& policy);
  Policy policy(Pass pass, const Barrier& barrier, size_t limit = SIZE_MAX) const;
  std::optional<Problem> objection(const Change& change, const Barrier& barrier) const;
  Result<Next> carry_out(Plan plan, Pass pass, const Barrier& barrier, bool last_round);
  Status bring_down(std::vector<Change> changes, const Meter& meter);
  Status give_up();
  bool may_remove(const SyncState::Lines& removals, bool accepted);
  Status save();

  const EngineOptions options_;
  Peer& peer_;
  UniqueFd state_lock_;
  std::unique_ptr<WorkspaceRules> rule_source_;
  Rules rules_;
  SyncState sync_state_;
  std::optional<Baseline> baseline_;
  std::unique_ptr<UndoLog> undo_log_;
  Problems problems_;
  InboundPolicy inbound_;
  Replica host_;
  WipeGuard wipe_guard_;
  ChangeDispatcher dispatcher_;
  PlanRecorder recorder_;
  std::optional<Checkpointer> checkpointer_;  // whenever there is a baseline
  std::function<void(const Change&)> on_pull_;

  std::string identity_;  // that the SyncState's agreements belong to
  Both<std::string> boots_;
  bool has_old_digests_ = false;  // see renew_digests()
  // The sandbox's large files, each with the count of such findings when its own came.
  std::map<RelPath, uint64_t> large_files_;
  uint64_t large_findings_ = 0;
  // Rules that differ from those in force, and when the background may take them up.
  std::optional<std::pair<RuleSet, Clock::time_point>> new_rules_;
  bool host_news_ = true;  // the sandbox may lack something of the host's
  bool must_plan_ = true;
  size_t stuck_ = 0;  // open lines that only the user can settle
  std::atomic<size_t> pending_ = 0;
  std::atomic<size_t> undo_depth_ = 0;
};

}  // namespace hermitfs::sync
