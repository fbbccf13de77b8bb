#pragma once

#include "daemon/mount_mode.h"

namespace hermitfs {

// Brings the destination up to date with the sandbox's workspace, under the destination's rules,
// and lists the changes ("add src/main.c"). It replaces and deletes only what an earlier pull put
// there. A missing destination is made, but not its parent. It needs the link's one sync session.
Result<ctl::SyncResult> pull_workspace(Link& link, const ModeOptions& options,
                                       const ctl::Pull& request, ProgressSink& caller);

}  // namespace hermitfs
