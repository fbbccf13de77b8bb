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
  kAgree,  // as the two sides stand
  kPush,
  kPull,
  kConflict,
  kWait,  // one side has something there that is not carried
};

// For one path by itself.
Action decide(const Row& row);
// Likewise for a copy, in which nothing goes up, and only what came down may be replaced.
Action decide_one_way(const Row& row);

// Whether the wipe guard protects the host's file: it is one that the host supplied, or in a copy,
// one that came down.
bool is_guarded(const Row& row, bool one_way);
// Whether the host's file would be gone, empty or of another type if it followed the sandbox.
bool loses_content(const Row& row);

// Makes one side's path like the other's.
struct Change {
  Role to = Role::kHost;
  RelPath path;
  Node expected;  // what that side has now
  Node source;    // what the other has
  // The mode is news on the receiving side, if on either, and so it stays.
  bool keeps_mode = false;
  // For a conflict: the name that the sandbox's version gets. In the sandbox it is moved there. On
  // the host it is copied there.
  std::optional<RelPath> aside;

  bool operator==(const Change&) const = default;
};

struct Policy {
  bool one_way = false;
  bool changes_host = true;  // if not, that is left for a later plan
  size_t limit = SIZE_MAX;   // roughly, of additions and of removals from the sandbox
  // Why a change must not be made, if it must not.
  std::function<std::optional<Problem>(const Change&)> objection;
};

struct Plan {
  // Creations and edits, each folder before what it holds.
  Both<std::vector<Change>> additions;
  // Deletions, and folders that give way to something else, each folder after what it holds.
  std::vector<Change> sandbox_removals;
  // All of them, whatever the limit, since they are judged together. Guarded files that lose their
  // content in any other way count too. See removals_from_host().
  SyncState::Lines host_removals;
  SyncState::Lines conflicts;
  SyncState::Lines agreed;
  SyncState::Lines foreign;  // agreed too, as the sandbox's own
  // Folders that one side removed, and that the other keeps for what is not synced in them.
  SyncState::Lines kept;
  SyncState::Lines waiting;
  std::map<RelPath, Problem> objections;
  size_t put_off = 0;  // changes to the host that the Policy leaves for later
  // The limit was reached. Removals wait until all additions fit, so that a renamed file is still
  // there to be copied.
  bool partial = false;
};

// For the SyncState's open lines.
Plan reconcile(const SyncState& sync_state, const Policy& policy);
// Those of a Plan's host_removals that only delete what the sandbox made itself.
SyncState::Lines unguarded_deletions(const SyncState::Lines& removals);
// For some of a Plan's host_removals. A path that the host has edited since is passed over.
std::vector<Change> removals_from_host(std::span<const SyncState::Line* const> lines, bool one_way);

}  // namespace hermitfs::sync
