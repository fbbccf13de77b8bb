#include "daemon/shutdown_status.h"

#include "base/interrupt.h"

namespace hermitfs {

void ShutdownStatus::notice(const std::string& text) {
  const Lock lock(mutex_);
  notices_.push_back(text);
}

void ShutdownStatus::progress(const ProgressUpdate& progress) {
  const Lock lock(mutex_);
  progress_ = progress;
  changed_.notify_all();
}

void ShutdownStatus::finish(Result<int> outcome) {
  const Lock lock(mutex_);
  outcome_ = std::move(outcome);
  changed_.notify_all();
}

Result<int> ShutdownStatus::await(ProgressSink& caller) {
  Lock lock(mutex_);
  for (std::optional<ProgressUpdate> shown; !outcome_;) {
    TRY(wait_until(changed_, lock,
                   [&]() REQUIRES(mutex_) { return outcome_ || progress_ != shown; }));
    shown = progress_;
    lock.unlock();
    if (shown) caller.progress(*shown);
    lock.lock();
  }
  const std::vector<std::string> notices = notices_;
  const Result<int> outcome = *outcome_;
  lock.unlock();
  for (const std::string& text : notices) caller.notice(text);
  return outcome;
}

}  // namespace hermitfs
