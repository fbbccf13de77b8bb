#pragma once

#include <string>

#include "backends/dialogue.h"

namespace hermitfs {

// Turns kRemoteShell into the agent, which is uploaded first unless the sandbox has one with the
// right SHA-256. Its folder is outside `root`. The sandbox needs only sh, and coreutils or busybox.
Status start_agent(Channel& shell, const std::string& root, const Patience& patience);

}  // namespace hermitfs
