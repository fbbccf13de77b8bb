#pragma once

#include "sync/index.h"
#include "sync/problems.h"
#include "sync/undo_log.h"

namespace hermitfs::sync {

struct Undone {
  size_t paths = 0;
  size_t recovered = 0;         // of those, files that had been deleted or emptied
  bool had_changes = false;     // whether or not they could be undone
  bool held_deletions = false;  // the step had some held back
};

// Reverses the latest command or sync in the host's tree. A path that has been edited since stays
// as it is, and `problems` is told where its earlier content lies. After an error the step is still
// there, to be tried again. ENOENT if there is nothing to undo.
Result<Undone> undo_latest(UndoLog& log, Index& host, Problems& problems);
// Whether that command or sync had deletions held back.
Result<bool> latest_step_held(UndoLog& log);

}  // namespace hermitfs::sync
