#include "base/worker.h"

#include <utility>

namespace hermitfs {

Worker::~Worker() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Worker::post(std::function<void()> job) {
  const Lock lock(mutex_);
  jobs_.push_back(std::move(job));
  if (!thread_.joinable()) thread_ = std::thread(&Worker::run, this);
  changed_.notify_one();
}

bool Worker::idle() const {
  const Lock lock(mutex_);
  return jobs_.empty();
}

void Worker::run() {
  Lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [this]() REQUIRES(mutex_) { return stopping_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    auto job = std::move(jobs_.front());
    lock.unlock();
    std::exchange(job, nullptr)();
    lock.lock();
    jobs_.pop_front();
  }
}

}  // namespace hermitfs
