#include "sync/background_sink.h"

namespace hermitfs::sync {
namespace {

constexpr size_t kMaxWaitingBatches = 32;

}  // namespace

Status BackgroundSink::apply(std::vector<Delta> deltas) {
  TRY(await_all_but(kMaxWaitingBatches - 1));
  worker_->post([this, outcome = outcomes_.emplace_back(), deltas = std::move(deltas)]() mutable {
    const InterruptScope scope([this] { return is_cancelled_.load(); });
    if (health_) health_ = InterruptScope::check();
    if (health_) health_ = apply_(std::move(deltas));
    outcome.set(health_);
  });
  return {};
}

void BackgroundSink::stop() {
  is_cancelled_ = true;
  worker_.reset();
}

Status BackgroundSink::await_all_but(size_t count) {
  while (outcomes_.size() > count || (!outcomes_.empty() && outcomes_.front().ready())) {
    const Future<Done> oldest = std::move(outcomes_.front());
    outcomes_.pop_front();
    TRY(oldest.take());
  }
  return {};
}

}  // namespace hermitfs::sync
