// A mutex whose use clang checks while compiling (-Wthread-safety). Other compilers ignore the
// annotations.
//
//   Mutex mutex_;
//   int count_ GUARDED_BY(mutex_) = 0;
//   void count_one() REQUIRES(mutex_);
//
// Clang checks a lambda as a function of its own, so one that runs under the lock says so:
//
//   Lock lock(mutex_);
//   changed_.wait(lock, [&]() REQUIRES(mutex_) { return count_ > 0; });
#pragma once

#include <mutex>

#ifdef __clang__
#define THREAD_ANNOTATION(...) __attribute__((__VA_ARGS__))
#else
#define THREAD_ANNOTATION(...)
#endif

#define GUARDED_BY(mutex) THREAD_ANNOTATION(guarded_by(mutex))
#define REQUIRES(...) THREAD_ANNOTATION(requires_capability(__VA_ARGS__))

namespace hermitfs {

class THREAD_ANNOTATION(capability("mutex")) Mutex {
  friend class Lock;
  std::mutex mutex_;
};

// Holds a Mutex until the end of its scope. It is a std::unique_lock, so std::condition_variable
// and wait_until() take it.
class THREAD_ANNOTATION(scoped_lockable) Lock : public std::unique_lock<std::mutex> {
 public:
  explicit Lock(Mutex& mutex) THREAD_ANNOTATION(acquire_capability(mutex))
      : unique_lock(mutex.mutex_) {}
  ~Lock() THREAD_ANNOTATION(release_capability()) = default;

  void lock() THREAD_ANNOTATION(acquire_capability()) { unique_lock::lock(); }
  void unlock() THREAD_ANNOTATION(release_capability()) { unique_lock::unlock(); }
};

}  // namespace hermitfs
