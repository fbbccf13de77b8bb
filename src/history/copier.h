#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "base/mutex.h"
#include "history/history.h"

namespace hermitfs::history {

// Copies the newest versions from the workspace into the store, on a thread of its own. So they are
// still there as the base of a merge once the host has edited its files. It goes through the whole
// tree once, and then through the paths that it is given. Thread-safe.
class Copier {
 public:
  // Gets the versions that the workspace no longer has. It may be null.
  using OnLacking = std::function<void(Nodes)>;

  Copier(History& history, std::shared_ptr<PinnedTree> workspace, OnLacking on_lacking);

  void copy_soon(const PathSet& paths);
  // Rests for a moment, to leave the processor and the store to a command.
  void yield();

 private:
  void run(const std::stop_token& stop);
  Status await_turn();
  Status copy(Nodes& versions);
  Status copy_all();
  Status copy_queued();

  History& history_;
  const std::shared_ptr<PinnedTree> workspace_;
  const OnLacking on_lacking_;

  Mutex mutex_;
  std::condition_variable woken_;
  PathSet queue_ GUARDED_BY(mutex_);
  PathSet busy_ GUARDED_BY(mutex_);  // large files that were still changing
  Clock::time_point not_before_ GUARDED_BY(mutex_);
  bool stopping_ GUARDED_BY(mutex_) = false;
  std::jthread thread_;
};

}  // namespace hermitfs::history
