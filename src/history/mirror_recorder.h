#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "base/mutex.h"
#include "history/command_steps.h"
#include "history/copier.h"
#include "history/left_alone.h"
#include "history/mount_writes.h"
#include "history/root_removal.h"
#include "sync/recorder.h"
#include "sync/transfer.h"
#include "tree/write_listener.h"

namespace hermitfs::history {

// Feeds the history from a mirror's sync. The sandbox's changes, the writes through the mount and
// the edits in the workspace each gather in a step of their own. Whoever has the engine may use it,
// and any thread may call the WriteListener's members and problem().
class MirrorRecorder final : public sync::Recorder, public WriteListener {
 public:
  struct Options {
    std::shared_ptr<PinnedTree> workspace;
    // If set, writes through the mount are an agent's. It is asked before one costs a whole file.
    std::function<Status(const RelPath&)> admit_loss;
  };

  static Result<std::unique_ptr<MirrorRecorder>> create(History& history, Options options);

  // After the first sync.
  void start();
  // Each of these closes all steps. A failure shows in problem().
  uint64_t begin_command(const std::vector<std::string>& words);
  void end_command(uint64_t id, const std::vector<std::string>& words, std::optional<int> status);
  void cut();
  // While jobs run, the sandbox's changes wait for one of them to end.
  void count_jobs(int more) { jobs_ = std::max(0, jobs_ + more); }
  // When cut_if_quiet() has something to do.
  std::optional<Clock::time_point> due() const;
  void cut_if_quiet();
  // Until it is called with null, what the sync does follows from `step`, and belongs to it.
  void attribute_to(const OpenStep* step) { cause_ = step; }

  // Fetches the versions that are held or left alone, which the workspace does not have.
  bool lacks_held() const { return !unfetched_.empty(); }
  Status fetch_held(sync::Source& sandbox);
  // What went with a root that was removed under this mount, once the new one has been seeded.
  std::optional<RootRemoval> take_root_removal() {
    return knows_tree_ ? std::exchange(root_removal_, std::nullopt) : std::nullopt;
  }
  // Why the latest changes are not recorded; empty if they are.
  std::string problem() const;

  Status check_room(uint64_t bytes) const override { return history_.check_room(bytes); }
  Status keep(const RelPath& path, const Node& before, const Node& after, bool appends) override;
  void cancel() override;
  void host_changed(const RelPath& path, const Node& before, const Node& after) override;
  void sandbox_changed(const sync::Update& update) override;
  void pushed(const RelPath& path, const Node& result) override;
  void lost_track(bool is_new) override;
  void commit(const sync::SyncState* sync_state, const Rules& rules) override;
  void synced(const sync::SyncState& sync_state, const Rules& rules) override;

  Status before_loss(const RelPath& path, Loss loss) override;
  void on_write(const RelPath& path, bool below) override;
  bool counts_losses() const override { return options_.admit_loss != nullptr; }

 private:
  using Transitions = std::vector<std::pair<RelPath, Transition>>;

  MirrorRecorder(History& history, Options options, Place place);

  const OpenStep& sandbox_step() const {
    return cause_ != nullptr ? *cause_ : knows_tree_ ? sandbox_step_ : adopt_step_;
  }
  void note(const Status& status);
  void note_activity();
  void close_host_steps();
  void copy_recent();
  Status note_root_removal();
  Status record_applied();
  Status record_host_changes();
  Status record_pushes();
  Status record_sandbox_changes(const Rules& rules, Paths::Origin origin);
  Status compare(const sync::SyncState& sync_state);
  Status store_held(const sync::SyncState& sync_state, bool is_first);
  Status keep_unrecorded(const RelPath& path, Loss loss);

  History& history_;
  const Options options_;
  const Place place_;
  CommandSteps commands_;
  uint64_t last_command_ = 0;
  int jobs_ = 0;
  OpenStep sandbox_step_;
  OpenStep mount_step_;
  OpenStep workspace_step_{StepKind::kWorkspace};
  OpenStep adopt_step_{StepKind::kAdopt};
  const OpenStep* cause_ = nullptr;
  std::optional<Clock::time_point> first_change_;  // of the open steps
  Clock::time_point last_change_;

  bool knows_tree_ = false;
  bool must_compare_ = true;
  // What the next commit stores.
  Transitions applied_;  // to the host, and not yet stored because they replace nothing
  std::optional<std::pair<RelPath, Transition>> latest_applied_;
  std::map<RelPath, Transition> host_changes_;
  Nodes pushes_;
  Nodes sandbox_changes_;

  PathSet recent_;  // whose newest bytes the store may lack
  sync::InlineContents inline_contents_;
  size_t inline_bytes_ = 0;
  Nodes held_;  // with their bases
  Nodes unfetched_;
  std::optional<RootRemoval> root_removal_;
  LeftAlone left_alone_{history_};

  mutable Mutex mutex_;
  MountWrites writes_ GUARDED_BY(mutex_);
  // What writes through the mount have replaced, where no scan had seen it yet.
  Nodes replaced_ GUARDED_BY(mutex_);
  std::string problem_ GUARDED_BY(mutex_);

  std::optional<Copier> copier_;  // from start() on
};

// What the host may believe of a path: one that the rules leave out has no content.
Node screened(const Rules& rules, const RelPath& path, const Node& node);

}  // namespace hermitfs::history
