#pragma once

// How the sync engine's reports reach the user, in both modes.

#include <fmt/core.h>

#include "sync/engine.h"
#include "wire/control_messages.h"

namespace hermitfs {

inline sync::OnProgress show_sync_progress(ProgressSink& user) {
  return [&user](uint64_t files, uint64_t bytes) {
    user.progress({fmt::format("Syncing: {} files,", files), bytes});
  };
}

// It waits while the user's process is suspended, so no lock may be held.
inline ctl::SyncResult show_notices(const sync::Problems::Notices& notices, ProgressSink& user) {
  for (const std::string& text : notices.lines) user.notice(text);
  return {notices.in_sync};
}

}  // namespace hermitfs
