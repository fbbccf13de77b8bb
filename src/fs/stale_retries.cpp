#include "fs/stale_retries.h"

#include <vector>

#include "base/maps.h"

namespace hermitfs {

StaleRetries::Request::Request(StaleRetries& retries, pid_t caller)
    : retries_(retries), caller_(caller) {
  const Lock lock(retries_.mutex_);
  began_ = retries_.ticks_;
  ++retries_.new_requests_;
}

StaleRetries::Request::~Request() {
  const Lock lock(retries_.mutex_);
  --(began_ == retries_.ticks_ ? retries_.new_requests_ : retries_.slow_requests_);
  Retry* const retry = find_ptr(retries_.retries_, caller_);
  if (retry != nullptr && ++retry->requests <= kWalkRequests)
    retry->silent_ticks = retry->stalled_ticks = 0;
}

void StaleRetries::begin(pid_t caller, NodeId stale) {
  if (caller == 0) return;  // it stands for all threads of other PID namespaces
  Retry retry{.revalidated = {stale}};
  const Lock lock(mutex_);
  std::swap(retries_[caller], retry);
  if (!ticking_ || std::exchange(sweeping_, true)) return;
  sweeper_.post([this] {
    do std::this_thread::sleep_for(kTick);
    while (tick());
  });
}

bool StaleRetries::is_retrying(pid_t caller) {
  const Lock lock(mutex_);
  return retries_.contains(caller);
}

bool StaleRetries::looked_up(pid_t caller, NodeId node, const RelPath& path) {
  const Lock lock(mutex_);
  Retry* const retry = find_ptr(retries_, caller);
  if (retry == nullptr) return false;
  retry->revalidated.insert(node);
  retry->latest = node;
  retry->latest_path = path;
  return true;
}

bool StaleRetries::is_revalidated(pid_t caller, NodeId node) {
  const Lock lock(mutex_);
  const Retry* const retry = find_ptr(retries_, caller);
  return retry != nullptr && retry->revalidated.contains(node);
}

std::optional<RelPath> StaleRetries::path_to(pid_t caller, NodeId node) {
  const Lock lock(mutex_);
  const Retry* const retry = find_ptr(retries_, caller);
  if (retry == nullptr || retry->latest != node) return std::nullopt;
  return retry->latest_path;
}

void StaleRetries::forget_lookups() {
  const Lock lock(mutex_);
  for (auto& [caller, retry] : retries_) retry.revalidated.clear();
}

bool StaleRetries::continues(pid_t caller) {
  decltype(retries_)::node_type ended;
  const Lock lock(mutex_);
  const auto retry = retries_.find(caller);
  if (retry == retries_.end()) return false;
  if (retry->second.asked) ended = retries_.extract(retry);
  return ended.empty();
}

void StaleRetries::hold(pid_t caller, Held held) {
  const Lock lock(mutex_);
  if (Retry* const retry = find_ptr(retries_, caller)) std::swap(retry->held, held);
}

std::optional<Attr> StaleRetries::attributes(pid_t caller, NodeId node) {
  const Lock lock(mutex_);
  Retry* const retry = find_ptr(retries_, caller);
  if (retry == nullptr || retry->held.node != node) return std::nullopt;
  retry->asked = true;
  return retry->held.attr;
}

std::unique_ptr<File> StaleRetries::finish(pid_t caller, NodeId node) {
  decltype(retries_)::node_type ended;
  const Lock lock(mutex_);
  ended = retries_.extract(caller);
  return ended && ended.mapped().held.node == node ? std::move(ended.mapped().held.file) : nullptr;
}

bool StaleRetries::tick() {
  std::vector<Retry> ended;
  const Lock lock(mutex_);
  const bool is_stalled = slow_requests_ > 0;
  slow_requests_ += std::exchange(new_requests_, 0);
  ++ticks_;
  for (auto retry = retries_.begin(); retry != retries_.end();) {
    if (is_stalled ? ++retry->second.stalled_ticks > kStalledTicks
                   : ++retry->second.silent_ticks > kSilentTicks)
      ended.push_back(std::move(retries_.extract(retry++).mapped()));
    else
      ++retry;
  }
  return sweeping_ = !retries_.empty();
}

}  // namespace hermitfs
