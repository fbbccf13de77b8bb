#pragma once

// Histories by name: those of the sandboxes on record, and those that have outlived theirs.

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "sandbox/registry.h"

namespace hermitfs {

inline constexpr std::chrono::days kHistoryRetention{30};

struct NamedHistory {
  std::string id;  // its sandbox's, with "-2" and so on where one sandbox has left several
  std::string source;
  std::string folder;
  std::string state_folder;  // holds the copy of the sandbox's commits
  // These are empty if it cannot be read.
  std::string workspace;
  std::string mountpoint;
  int64_t step = 0;                   // the latest
  std::optional<WallTime> step_time;  // absent for the seed
  bool is_restorable = false;
  std::string fork_of;  // the id that --restore named for it, or for a lost one that it follows

  std::optional<WallTime> ended;  // absent while its sandbox is on record
  // Its sandbox was lost, not recreated, so the next one of that source is restored from it.
  bool awaits_successor = false;

  // When `prune` may remove one that has ended.
  WallTime kept_until() const { return ended.value_or(WallTime()) + kHistoryRetention; }
  // "step 3 (2030-01-31T12:00:00Z)", or "its seed".
  std::string describe_step() const;
};

Result<NamedHistory> history_of(const SandboxRecord& record);

Status set_fork_of(const std::string& history_folder, const std::string& id);

// Oldest first.
Result<std::vector<NamedHistory>> list_kept_histories();

// `name` is an id, or a source in any spelling. A source means the sandbox that has that name now,
// or else the last one that had it.
Result<NamedHistory> find_history(Registry& registry, const std::string& name);

// Moves the sandbox's history to where it outlives the sandbox.
Result<NamedHistory> move_to_kept_histories(const SandboxRecord& record, bool awaits_successor);

// The newest history of that source that awaits a successor.
Result<std::optional<NamedHistory>> find_predecessor(const std::string& source);

// The next sandbox of that source starts afresh. Returns whether it would not have.
Result<bool> cancel_succession(const std::string& source);

Status remove_kept_history(const NamedHistory& history);

// Says how long it stays, and how to use it.
std::string explain_kept_history(const NamedHistory& history);

}  // namespace hermitfs
