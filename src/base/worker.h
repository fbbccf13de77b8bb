#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>

#include "base/mutex.h"

namespace hermitfs {

// One thread that runs jobs in the order given. It starts with the first job, and its destructor
// waits for all of them.
class Worker {
 public:
  ~Worker();
  void post(std::function<void()> job);
  // True when every job posted so far has ended.
  bool idle() const;

 private:
  void run();

  mutable Mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_ GUARDED_BY(mutex_);  // the first one stays while it runs
  bool stopping_ GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace hermitfs
