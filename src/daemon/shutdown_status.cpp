#include "daemon/shutdown_status.h"

#include "base/interrupt.h"

namespace hermitfs {

void ShutdownStatus::notice(const std::string& text) {
  const std::lock_guard lock(mutex_);
  notices_.push_back(text);
}

void ShutdownStatus::progress(const ctl::Progress& progress) {
  const std::lock_guard lock(mutex_);
  progress_ = progress;
  changed_.notify_all();
}

void ShutdownStatus::conclude(Result<int> outcome) {
  const std::lock_guard lock(mutex_);
  outcome_ = std::move(outcome);
  changed_.notify_all();
}

Result<int> ShutdownStatus::follow(ProgressSink& follower) {
  std::unique_lock lock(mutex_);
  for (std::optional<ctl::Progress> shown; !outcome_;) {
    TRY(wait_until(changed_, lock, [&] { return outcome_ || progress_ != shown; }));
    shown = progress_;
    lock.unlock();
    if (shown) follower.progress(*shown);
    lock.lock();
  }
  // Nothing changes after the outcome.
  lock.unlock();
  for (const std::string& text : notices_) follower.notice(text);
  return *outcome_;
}

}  // namespace hermitfs
