#pragma once

// Telling what a crash did to a file from an edit.

#include "sync/baseline.h"
#include "sync/side.h"
#include "sync/sync_state.h"

namespace hermitfs::sync {

// For a current SyncState, after the sides in `crashed` went down in the middle of a sync. Where
// one has lost what it had yet to flush, the agreement is changed so that the other side's version
// comes back. Where that cannot be told, both versions will be kept. Returns how many paths it
// changed.
Result<size_t> distrust_unflushed(SyncState& sync_state, Baseline& baseline, Both<bool> crashed,
                                  Both<Side*> sides);

// For a current SyncState from a baseline of format 1. That hashed a large file's zeros and a
// database with a write-ahead log in another way, so those whose times have not moved get today's
// digests.
void renew_digests(SyncState& sync_state);

// Among `conflicts`, finds the files of which one side has only the beginning, as after an append
// that was cut off or went unrecorded. The longer one is to win. Returns whether there were any.
Result<bool> resolve_prefixes(const SyncState::Lines& conflicts, SyncState& sync_state,
                              Both<Side*> sides);

}  // namespace hermitfs::sync
