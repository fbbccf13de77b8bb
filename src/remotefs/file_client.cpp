#include "remotefs/file_client.h"

namespace hermitfs {

// One thread at a time submits the oldest request, whoever queued it.
void FileClient::flush(std::unique_lock<std::mutex>& lock) {
  for (uint64_t wanted = queued_; queued_ - outbox_.size() < wanted;) {
    if (std::exchange(submitting_, true)) {
      submitted_.wait(lock);
      continue;
    }
    Outgoing request = std::move(outbox_.front());
    lock.unlock();
    const Status sent = std::exchange(request.submit, nullptr)();
    lock.lock();
    outbox_.pop_front();
    submitting_ = false;
    submitted_.notify_all();
    if (sent) continue;
    request.fail(sent.error());
    answered_.notify_all();
    wanted = queued_;  // the callback may have queued more
  }
}

Status FileClient::wait(std::unique_lock<std::mutex>& lock, const std::function<bool()>& ready) {
  if (ready()) return {};
  const Permit waiting = link_.count_wait();
  flush(lock);
  Status reachable;
  TRY(wait_until(answered_, lock, [&] {
    if (ready()) return true;
    if (lasting_ > 0 && link_.status().state == LinkStatus::State::kDown) reachable = link_.admit();
    return !reachable;
  }));
  return reachable;
}

void FileClient::unlocked(std::unique_lock<std::mutex>& lock, const std::function<void()>& work) {
  if (!submitting_) flush(lock);  // a reader of the disk cache waits for no writer's compression
  lock.unlock();
  work();
  lock.lock();
}

}  // namespace hermitfs
