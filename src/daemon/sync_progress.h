#pragma once

// How the sync engine's reports reach the user, for mirror mode and for `pull`.

#include <fmt/core.h>

#include "sync/engine.h"
#include "wire/control_messages.h"

namespace hermitfs {

inline sync::Meter show_sync_progress(ProgressSink& user) {
  return [&user](uint64_t files, uint64_t bytes) {
    user.progress({fmt::format("Syncing: {} files,", files), bytes});
  };
}

// It waits while the user's process is suspended, so no lock may be held.
inline ctl::SyncResult show_news(const sync::Problems::News& news, ProgressSink& user) {
  for (const std::string& text : news.notices) user.notice(text);
  return {news.settled};
}

}  // namespace hermitfs
