#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>

#include "base/clock.h"
#include "base/io.h"
#include "base/mutex.h"

namespace hermitfs {

// Runs callbacks on one thread, when a descriptor is ready or a time has come.
class EventLoop {
 public:
  using Callback = std::function<void()>;

  // From the loop's thread. `ready` runs for as long as poll(2) reports `events`, an error or a
  // hang-up; it may run once too often, so `fd` should be non-blocking. One watch per descriptor.
  void watch(int fd, short events, Callback ready);
  void unwatch(int fd);

  // From any thread.
  void post(Callback callback) { after({}, std::move(callback)); }
  void after(Clock::duration delay, Callback callback);
  void stop();

  void run();

 private:
  struct Watch {
    short events = 0;
    std::shared_ptr<Callback> ready;
  };
  // Runs the timers that are due, and returns poll's timeout for the next.
  int run_timers();

  std::map<int, Watch> watches_;
  EventFd wakeup_;
  std::atomic<bool> stopped_ = false;
  Mutex timers_mutex_;
  std::multimap<Clock::time_point, Callback> timers_ GUARDED_BY(timers_mutex_);
};

}  // namespace hermitfs
