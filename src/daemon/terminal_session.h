#pragma once

#include "backends/sandbox.h"
#include "daemon/control.h"
#include "wire/link.h"

namespace hermitfs {

// Runs a command on a terminal that the provider makes, between two barriers, and returns its exit
// status. It is given up when the Link loses `connection`, as one that the agent runs would be.
Result<int> run_on_lent_terminal(Sandbox& sandbox, Link& link, uint64_t connection,
                                 const CommandSpec& spec, ControlConnection& caller);

}  // namespace hermitfs
