#pragma once

// Whether a deferred change may still be made. Its program was told long ago that it succeeded, so
// it must not overwrite or remove anything that the host had not seen by then.

#include "agent/change_ledger.h"
#include "tree/tree.h"

namespace hermitfs {

// Fills in what earlier changes have left. kNeedsRefused if one of them was not made.
Status resolve_expectations(const ChangeLedger& ledger, msg::Deferred& change);

// For an `open` or a `path_op`. If the workspace is already as the change would leave it, returns
// the file that it is about. Otherwise it makes the request as exclusive as it can be.
// kRivalChange if the workspace is not as expected.
Result<std::optional<msg::Seen>> check_deferred(Tree& tree, msg::Deferred& change, bool resumed);

// Likewise for the file of a `file_op`, which is harmless to make again.
Status check_deferred(File& file, const msg::Deferred& change, bool resumed);

}  // namespace hermitfs
