#pragma once

// `pull`, `push` and `undo` as requests to the daemon: what the two modes have in common.

#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "base/progress_sink.h"
#include "history/undo.h"
#include "policy/workspace_rules.h"
#include "wire/control_messages.h"

namespace hermitfs {

// `log` and `diff` show what is on the host, so they wait only this long for the rest.
inline constexpr auto kLongestWaitForSteps = std::chrono::seconds(3);
inline constexpr const char* kStillRecording =
    "the latest changes are not recorded yet; `hermitfs sync` waits for them";

// What an operation has to tell its caller, once it holds no lock.
struct HistoryReport {
  sync::Problems::Notices notices;
  std::string output;
};

// Waits for the turn at the history of that sandbox, which lasts as long as the result.
Result<UniqueFd> lock_history(const std::string& state_folder);

// It waits while the user's process is suspended.
ctl::SyncResult show_report(const HistoryReport& report, ProgressSink& user);

// One thread at a time may use an object, but for add_status().
class HistoryRequests {
 public:
  // `workspace` is null if there is none.
  HistoryRequests(history::History& history, std::shared_ptr<PinnedTree> workspace,
                  std::string state_folder, std::string mountpoint)
      : history_(history),
        workspace_(std::move(workspace)),
        state_folder_(std::move(state_folder)),
        mountpoint_(std::move(mountpoint)) {}

  // Notes in the history what `log` and `diff` need without a daemon.
  Status note_mount(bool root_is_home);
  void set_root_is_home(bool root_is_home) { root_is_home_ = root_is_home; }
  // Of a folder on the host, which need not exist.
  WorkspaceRules& rules_of(const std::string& folder);
  // Where `request` goes. It refuses a folder that a sandbox must not write to.
  Result<std::string> destination_of(const ctl::Pull& request) const;

  // Each leaves its step open. A missing destination is made, but not its parent.
  Status pull(history::Operation& operation, const ctl::Pull& request);
  Status push(history::Operation& operation, const ctl::Push& request);
  Result<history::Undone> undo(history::Operation& operation, const ctl::Undo& request,
                               history::PathSet given_back = {});
  // Closes the step, also after an `outcome` that is an error, and lists the changes.
  Result<HistoryReport> finish(history::Operation& operation, const Status& outcome);

  // `problem` says why the latest changes are not recorded, if they are not.
  void add_status(nlohmann::json& report, const std::string& problem) const;

 private:
  Result<std::shared_ptr<PinnedTree>> pin_destination(const std::string& path, bool dry_run) const;
  Error no_workspace(const char* advice) const;

  history::History& history_;
  const std::shared_ptr<PinnedTree> workspace_;
  const std::string state_folder_;
  const std::string mountpoint_;
  bool root_is_home_ = false;
  std::map<std::string, WorkspaceRules> rules_;
};

}  // namespace hermitfs
