#pragma once

// The three-way merge. Nothing here touches a disk or changes the SyncState.

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "sync/problems.h"
#include "sync/sync_state.h"

namespace hermitfs::sync {

enum class Action : uint8_t {
  kNoChange,  // the two sides stay as they are, and become the baseline
  kPush,
  kPull,
  kConflict,
  kWait,  // one side has something there that is not syncable
};

// What to do about one path, regardless of its folders.
Action decide(const PathState& state);

// Whether the wipe guard protects the host's file: one that the host supplied.
bool is_guarded(const PathState& state);
// Whether the host's file would be gone, empty or of another type if it followed the sandbox.
bool loses_content(const PathState& state);

// Makes one side's path like the other's.
struct Change {
  Role to = Role::kHost;
  RelPath path;
  Node expected;  // what that side has now
  Node source;    // what the other has
  // The sender has not changed the mode, so the receiver keeps its own.
  bool keeps_mode = false;
  // For a conflict: the name that the sandbox's version is moved to, there.
  std::optional<RelPath> aside;

  HERMITFS_FIELDS(to, path, expected, source, keeps_mode, aside)
  bool operator==(const Change&) const = default;
};

struct PlanOptions {
  bool changes_host = true;  // if not, that is left for a later plan
  size_t limit = SIZE_MAX;   // roughly, of additions and of removals from the sandbox
  // Why a change must not be made, if it must not.
  std::function<std::optional<Problem>(const Change&)> veto;
};

struct Plan {
  // Creations and edits, each folder before what it holds.
  Both<std::vector<Change>> additions;
  // Deletions, and folders that give way to something else, each folder after what it holds.
  std::vector<Change> sandbox_removals;
  // Never cut to the limit, since the wipe guard judges them together. Guarded files that would be
  // emptied or change their type count too. See removals_from_host().
  Rows host_removals;
  Rows conflicts;
  Rows no_change;
  Rows left_alone;  // no change either: the sandbox had them before the first sync
  // Folders that one side removed, and that the other keeps for what is not synced in them.
  Rows kept_folders;
  Rows waiting;
  std::map<RelPath, Problem> vetoes;
  size_t deferred = 0;  // changes to the host that are left for a later plan
  // The limit was reached. Removals wait until all additions fit, so that a renamed file is still
  // there to be copied.
  bool partial = false;
};

// Plans the SyncState's dirty rows.
Plan reconcile(const SyncState& sync_state, const PlanOptions& options);
// Those of a Plan's host_removals that only delete what the sandbox made itself.
Rows unguarded_deletions(const Rows& removals);
// The changes for some of a Plan's host_removals. A path that the host has edited since is skipped.
std::vector<Change> removals_from_host(std::span<const Row* const> rows);

}  // namespace hermitfs::sync
