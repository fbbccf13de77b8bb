#pragma once

// An undo or a push notes its changes to the sandbox before it sends them. If their outcomes are
// lost, the next session finds those that were made, and they do not pass for the sandbox's own.

#include "history/history.h"

namespace hermitfs::history {

// In place of any earlier ones.
Status store_intents(History& history, const OpenStep& step, Paths::Origin origin,
                     const Nodes& wanted);
Status forget_intents(History& history);

// Records the intended versions among a new session's `updates`, and forgets the intents. They go
// into `open` if that is their step, and otherwise into a new one like it. `open` may be null.
Status record_intended(History& history, const Nodes& updates, const OpenStep* open);

}  // namespace hermitfs::history
