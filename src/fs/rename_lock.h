#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>

#include "base/interrupt.h"

namespace hermitfs {

// Keeps paths true while they are in use: any number of calls may be inside, or one that renames a
// folder. Unlike std::shared_mutex its waits can be interrupted, and a rename is never starved.
class RenameLock {
 public:
  // Leaves when it goes.
  using Pass = std::unique_ptr<RenameLock, void (*)(RenameLock*)>;

  Result<Pass> enter() {
    std::unique_lock lock(mutex_);
    TRY(wait_until(changed_, lock, [this] { return !closed_; }));
    ++inside_;
    return Pass(this, [](RenameLock* gate) {
      const std::lock_guard held(gate->mutex_);
      if (--gate->inside_ == 0 && gate->closed_) gate->changed_.notify_all();
    });
  }

  Result<Pass> enter_alone() {
    Pass pass(nullptr, [](RenameLock* gate) {
      const std::lock_guard held(gate->mutex_);
      gate->closed_ = false;
      gate->changed_.notify_all();
    });
    std::unique_lock lock(mutex_);
    TRY(wait_until(changed_, lock, [this] { return !closed_; }));
    closed_ = true;
    pass.reset(this);
    TRY(wait_until(changed_, lock, [this] { return inside_ == 0; }));
    return pass;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  int inside_ = 0;
  bool closed_ = false;
};

}  // namespace hermitfs
