#pragma once

#include <string>

#include "transport/shell_handshake.h"

namespace hermitfs {

// Whether the home is the first place to try for the agent's folder, or the last.
enum class HomeIs { kPrivate, kAWorkspace };

// Turns kRemoteShell into the agent, which is uploaded first unless the sandbox has one with the
// right SHA-256. Its folder is outside `root`. The sandbox needs only sh, and coreutils or busybox.
Status start_agent(Channel& shell, const std::string& root, const Deadline& patience,
                   HomeIs home = HomeIs::kPrivate);

}  // namespace hermitfs
