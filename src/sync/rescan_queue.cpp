#include "sync/rescan_queue.h"

namespace hermitfs::sync {

// Further writes do not extend the wait, or a growing log would never be synced.
void RescanQueue::add(const RelPath& path, const Watcher::Hint& hint, Clock::time_point now) {
  constexpr auto kWaitForClose = 1s;
  Pending& pending = pending_.try_emplace(path, Pending{now}).first->second;
  if (hint.written && !hint.closed) {
    if (!pending.deadline) pending.deadline = now + kWaitForClose;
    pending.when = *pending.deadline;
  } else if (hint.closed || hint.renamed) {
    pending.when = now;
  }
  if (const auto throttled = throttled_.find(path); throttled != throttled_.end())
    pending.when = std::max(pending.when, throttled->second.until);
}

DueTime RescanQueue::due() const {
  DueTime earliest;
  for (const auto& [path, pending] : pending_) earliest = earlier_of(earliest, pending.when);
  return earliest;
}

std::set<RelPath> RescanQueue::take(Clock::time_point now, bool all) {
  std::erase_if(throttled_, [&](const auto& file) { return file.second.until <= now; });
  std::set<RelPath> paths;
  for (auto next = pending_.begin(); next != pending_.end();)
    if (const auto entry = next++; all || entry->second.when <= now)
      paths.insert(paths.end(), std::move(pending_.extract(entry).key()));
  return paths;
}

bool RescanQueue::is_being_rewritten(const RelPath& path) const {
  const auto found = throttled_.find(path);
  return found != throttled_.end() && found->second.rewritten;
}

}  // namespace hermitfs::sync
