#pragma once

#include <map>
#include <optional>
#include <set>

#include "base/clock.h"
#include "tree/watcher.h"

namespace hermitfs::sync {

// The paths that an Index must scan again, and from when on a background scan may do so.
class RescanQueue {
 public:
  // A file that is being written is due once it is closed, or a second after its first write.
  void add(const RelPath& path, const Watcher::Hint& hint, Clock::time_point now);
  void add_at(const RelPath& path, Clock::time_point when) { pending_[path] = {when}; }
  void remove(const RelPath& path) { pending_.erase(path); }
  bool contains(const RelPath& path) const { return pending_.contains(path); }
  DueTime due() const;
  // Removes and returns the paths that are due, or `all` of them.
  std::set<RelPath> take(Clock::time_point now, bool all);

  // For a large file that keeps changing: no hint makes it due before `until`. `rewritten` says
  // that it did more than grow.
  void throttle(const RelPath& path, Clock::time_point until, bool rewritten) {
    throttled_[path] = {until, rewritten};
  }
  bool is_being_rewritten(const RelPath& path) const;

 private:
  struct Pending {
    Clock::time_point when;
    DueTime deadline;  // of the wait for a writer's close
  };
  struct Throttle {
    Clock::time_point until;
    bool rewritten = false;
  };

  std::map<RelPath, Pending> pending_;
  std::map<RelPath, Throttle> throttled_;
};

}  // namespace hermitfs::sync
