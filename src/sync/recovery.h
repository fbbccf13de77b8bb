#pragma once

// Tells the damage of a crash from an edit.

#include "sync/baseline.h"
#include "sync/side.h"
#include "sync/sync_state.h"

namespace hermitfs::sync {

// Call with both sides scanned, after the sides in `crashed` went down during a sync. Where one
// lost unflushed data, the baseline is changed so that the other side's version comes back. Where
// that cannot be told, both versions will be kept. Returns how many paths it changed.
Result<size_t> recover_unflushed(SyncState& sync_state, Baseline& baseline, Both<bool> crashed,
                                 Both<Side*> sides);

// Call with both sides scanned, for a baseline of format 1. That hashed a large file's zeros and a
// database with a write-ahead log differently, so those whose times are unchanged get new digests.
void renew_digests(SyncState& sync_state);

// Among `conflicts`, finds the files of which one side has only the beginning, as after an append
// that was cut off or went unrecorded. The longer one is to win. Returns whether there were any.
Result<bool> resolve_prefixes(const Rows& conflicts, SyncState& sync_state, Both<Side*> sides);

}  // namespace hermitfs::sync
