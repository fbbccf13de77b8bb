#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <optional>

#include "base/worker.h"
#include "sync/side.h"

namespace hermitfs::sync {

// Applies deltas on a thread of its own, so that a seed reads its next files while the last ones
// are compressed and sent. After a failure nothing more is applied, and a later call returns it.
class BackgroundSink final : public Sink {
 public:
  using Apply = std::function<Status(std::vector<Delta>)>;

  explicit BackgroundSink(Apply apply) : apply_(std::move(apply)) {}
  ~BackgroundSink() override { stop(); }

  // It waits while the thread is a few megabytes behind.
  Status apply(std::vector<Delta> deltas) override;
  // Returns once all are applied.
  Status finish() { return await_all_but(0); }
  // Interrupts and drops what is left. No call may follow.
  void stop();

 private:
  Status await_all_but(size_t count);

  const Apply apply_;
  std::deque<Future<Done>> outcomes_;  // the oldest first
  Status health_;                      // only for the worker
  std::atomic<bool> is_cancelled_ = false;
  std::optional<Worker> worker_{std::in_place};
};

}  // namespace hermitfs::sync
