#pragma once

#include <algorithm>
#include <list>
#include <memory>

#include "base/interrupt.h"
#include "base/mutex.h"
#include "base/rel_path.h"

namespace hermitfs {

// Keeps paths true while they are in use. The rename of a folder excludes the calls at and below
// its two names, and no others. Its waits can be interrupted, and a rename is never starved.
class RenameLock {
 public:
  using Paths = std::vector<RelPath>;
  // Leaves when it goes.
  using Pass = std::unique_ptr<const Paths, std::function<void(const Paths*)>>;

  // `resolve` gives the call's paths. It runs again after each wait, since they may have changed.
  Result<Pass> enter(const std::function<Result<Paths>()>& resolve, bool renames = false) {
    Pass pass;
    Result<Paths> paths = Paths();
    Lock lock(mutex_);
    const auto is_in_the_way = [&](const Call& other) {
      return other.renames &&
             (covers(other.paths, *paths) || (renames && covers(*paths, other.paths)));
    };
    TRY(wait_until(left_, lock, [&]() REQUIRES(mutex_) {
      return !(paths = resolve()) || std::ranges::none_of(calls_, is_in_the_way);
    }));
    if (!paths) return paths.error();
    const auto call = calls_.insert(calls_.end(), {std::move(*paths), renames});
    pass = Pass(&call->paths, [this, call](const Paths*) {
      const Lock leaving(mutex_);
      calls_.erase(call);
      left_.notify_all();
    });
    const auto is_below = [&](const Call& other) { return covers(call->paths, other.paths); };
    if (renames)
      TRY(wait_until(left_, lock, [&]() REQUIRES(mutex_) {
        return std::none_of(calls_.begin(), call, is_below);
      }));
    return pass;
  }

 private:
  struct Call {
    Paths paths;
    bool renames = false;
  };

  static bool covers(const Paths& folders, const Paths& paths) {
    for (const RelPath& folder : folders)
      for (const RelPath& path : paths)
        if (folder.contains(path)) return true;
    return false;
  }

  Mutex mutex_;
  std::condition_variable left_;
  std::list<Call> calls_ GUARDED_BY(mutex_);  // the oldest first
};

}  // namespace hermitfs
