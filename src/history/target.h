#pragma once

// The trees that a pull, a push or an undo changes.

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "history/versions.h"
#include "sync/clock_skew.h"
#include "sync/inbound_policy.h"
#include "sync/replica.h"

namespace hermitfs::history {

// What is to be merged into one path.
struct Incoming {
  Node base;
  Node theirs;              // with the time that the file is to get
  bool is_trusted = false;  // the target has had `theirs` before, so the rules need not allow it
  std::optional<Ownership> ownership;
};
using Incomings = std::map<RelPath, Incoming>;

struct Edit {
  RelPath path;
  RelPath origin;  // the path whose merge it belongs to: another one for a conflict copy
  Node expected;
  Node wanted;
  std::optional<std::string> merged;  // the bytes of `wanted`, if a line merge made them
  bool is_late = false;               // it waits until what its folder holds has gone
  bool settles = true;                // once it is made, `origin` is merged
  Status outcome;
};

// The sandbox's side of a sync session that is open.
class LiveSandbox {
 public:
  virtual ~LiveSandbox() = default;

  virtual sync::Source& source() = 0;
  // Adds one outcome for each item, or fewer if it fails.
  virtual Status apply(sync::Source& from, std::vector<sync::TransferItem>& items,
                       const sync::TransferOptions& options,
                       std::vector<sync::Outcome>& outcomes) = 0;
  // After apply() has lost the session: opens another, and records what became of `step`'s intents.
  virtual Status resume(const OpenStep& /*step*/) { return os_error("resume", ECONNRESET); }
  virtual sync::ClockSkew clock_skew() = 0;
};

// One pull, push, undo or redo: what it works with, and what it has to report.
struct Operation {
  History& history;
  std::shared_ptr<PinnedTree> workspace;  // null if there is none
  LiveSandbox* sandbox = nullptr;         // null while it cannot be reached
  bool dry_run = false;
  sync::OnProgress progress;

  OpenStep step = OpenStep();  // for the caller to close
  sync::Problems problems;
  std::map<RelPath, const char*> changes;  // "add", "update", "delete" or "conflict"
};

class Target {
 public:
  explicit Target(Operation& operation)
      : operation_(operation), versions_(operation.history.store(), operation.workspace) {}
  virtual ~Target() = default;

  Operation& operation() const { return operation_; }
  Versions& versions() { return versions_; }

  virtual sync::Role role() const = 0;
  // By the target's own clock.
  virtual int64_t now_ns() = 0;
  virtual Result<Node> look(const RelPath& path) = 0;
  virtual Result<std::vector<RelPath>> children(const RelPath& folder) = 0;
  // `node` is what look() found.
  virtual Result<std::string> read(const RelPath& path, const Node& node) = 0;
  // Before veto() and apply(). `incomings` outlives those calls.
  virtual Status survey(const Incomings& /*incomings*/) { return {}; }
  virtual std::optional<sync::Problem> veto(const sync::Change& /*change*/) { return {}; }
  // Keeps what the edits replace, makes them, and records them in the operation's step. Each gets
  // its outcome.
  virtual Status apply(std::vector<Edit>& edits) = 0;

 protected:
  // Makes the bytes of an edit readable from versions_.
  Status offer(const Edit& edit);
  static sync::TransferItem item_for(const Edit& edit);
  // Gives each of `sent` its outcome, or else `failure`.
  static void note_outcomes(const std::vector<Edit*>& sent, std::vector<sync::Outcome>& outcomes,
                            const Status& failure);

  Operation& operation_;
  Versions versions_;
};

// A folder on the host. It reads only the paths that it is asked about.
class FolderTarget final : public Target, private sync::ApplyHooks {
 public:
  FolderTarget(Operation& operation, Place place, std::shared_ptr<PinnedTree> tree, Rules rules);

  sync::Role role() const override { return sync::Role::kHost; }
  int64_t now_ns() override { return wall_clock_ns(); }
  Result<Node> look(const RelPath& path) override;
  Result<std::vector<RelPath>> children(const RelPath& folder) override;
  Result<std::string> read(const RelPath& path, const Node& node) override;
  Status survey(const Incomings& incomings) override;
  std::optional<sync::Problem> veto(const sync::Change& change) override;
  Status apply(std::vector<Edit>& edits) override;

 private:
  Status precheck(const sync::Delta& delta) override;
  Status before_change(const RelPath& path, const Node& before, const Node& after,
                       bool appends) override;
  void after_change() override { policy_.after_change(); }
  void cancel() override { policy_.cancel(); }

  bool is_trusted(const RelPath& path) const;
  Status survey_markers(const RelPath& folder);
  Status survey_links(const RelPath& link, const Node& node);
  Status keep(const Edit& edit);
  Status record(const std::vector<Edit*>& edits);
  void send(sync::Source& from, const std::vector<Edit*>& edits);
  Status conclude(const std::vector<Edit*>& edits);

  const Place place_;
  const std::shared_ptr<PinnedTree> tree_;
  const Rules rules_;
  const Incomings* incomings_ = nullptr;
  sync::SyncState surroundings_;  // as much of both trees as the policy asks about
  sync::InboundPolicy policy_;
  sync::Replica replica_;
};

// The sandbox, as the history last saw it. Only apply() needs the link.
class SandboxTarget final : public Target {
 public:
  SandboxTarget(Operation& operation, Paths::Origin origin) : Target(operation), origin_(origin) {}

  sync::Role role() const override { return sync::Role::kSandbox; }
  int64_t now_ns() override;
  Result<Node> look(const RelPath& path) override;
  Result<std::vector<RelPath>> children(const RelPath& folder) override;
  Result<std::string> read(const RelPath& path, const Node& node) override;
  Status apply(std::vector<Edit>& edits) override;

 private:
  Status keep(std::vector<Edit>& edits);
  Result<bool> send(std::vector<Edit*>& edits);
  Status drop_finished(std::vector<Edit*>& edits);

  const Paths::Origin origin_;
};

// Closes the steps that a killed daemon left open. A FolderTarget records its edits before it makes
// them, so those that were never made are erased first.
Status recover_steps(History& history);

// The owner and extended attributes at `path`, unless a new file there would get the same.
std::optional<Ownership> unusual_ownership(PinnedTree& tree, const RelPath& path);

// The rules of a folder on the host, as if its .hermitignore allowed the `accepted` paths.
Result<Rules> rules_accepting(const Rules& rules, const PathSet& accepted);
// The rules for a session that is to see the `named` paths, though each side keeps its own.
Result<Rules> rules_revealing(History& history, const Rules& rules, const PathSet& named);

}  // namespace hermitfs::history
