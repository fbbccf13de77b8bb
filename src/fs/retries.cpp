#include "fs/retries.h"

#include <vector>

namespace hermitfs {
namespace {
// Nothing says when a stat() is over, or that the kernel will not try again.
constexpr auto kRetryLife = 1s;
}  // namespace

Retries::Retry* Retries::find(pid_t caller) {
  const auto retry = retries_.find(caller);
  return retry == retries_.end() ? nullptr : &retry->second;
}

void Retries::begin(pid_t caller, NodeId stale) {
  if (caller == 0) return;  // it stands for all threads of other PID namespaces
  Retry retry{.deadline = Clock::now() + kRetryLife, .settled = {stale}};
  const std::lock_guard lock(mutex_);
  std::swap(retries_[caller], retry);
  if (!std::exchange(sweeping_, true)) sweeper_.post([this] { sweep(); });
}

bool Retries::is_retrying(pid_t caller) {
  const std::lock_guard lock(mutex_);
  return find(caller) != nullptr;
}

bool Retries::looked_up(pid_t caller, NodeId node, const RelPath& path) {
  const std::lock_guard lock(mutex_);
  Retry* const retry = find(caller);
  if (retry == nullptr) return false;
  retry->settled.insert(node);
  retry->latest = node;
  retry->latest_path = path;
  return true;
}

bool Retries::is_settled(pid_t caller, NodeId node) {
  const std::lock_guard lock(mutex_);
  const Retry* const retry = find(caller);
  return retry != nullptr && retry->settled.contains(node);
}

std::optional<RelPath> Retries::path_to(pid_t caller, NodeId node) {
  const std::lock_guard lock(mutex_);
  const Retry* const retry = find(caller);
  if (retry == nullptr || retry->latest != node) return std::nullopt;
  return retry->latest_path;
}

void Retries::forget_lookups() {
  const std::lock_guard lock(mutex_);
  for (auto& [caller, retry] : retries_) retry.settled.clear();
}

bool Retries::continues(pid_t caller) {
  decltype(retries_)::node_type ended;
  const std::lock_guard lock(mutex_);
  const auto retry = retries_.find(caller);
  if (retry == retries_.end()) return false;
  if (retry->second.asked) ended = retries_.extract(retry);
  return ended.empty();
}

void Retries::hold(pid_t caller, Held held) {
  const std::lock_guard lock(mutex_);
  Retry& retry = retries_[caller];
  retry.deadline = Clock::now() + kRetryLife;
  std::swap(retry.held, held);
  if (!std::exchange(sweeping_, true)) sweeper_.post([this] { sweep(); });
}

std::optional<Attr> Retries::attributes(pid_t caller, NodeId node) {
  const std::lock_guard lock(mutex_);
  const auto retry = retries_.find(caller);
  if (retry == retries_.end() || retry->second.held.node != node) return std::nullopt;
  retry->second.asked = true;
  return retry->second.held.attr;
}

std::unique_ptr<File> Retries::finish(pid_t caller, NodeId node) {
  decltype(retries_)::node_type ended;
  const std::lock_guard lock(mutex_);
  ended = retries_.extract(caller);
  return ended && ended.mapped().held.node == node ? std::move(ended.mapped().held.file) : nullptr;
}

void Retries::sweep() {
  for (bool more = true; more;) {
    std::this_thread::sleep_for(200ms);
    std::vector<Retry> ended;
    const std::lock_guard lock(mutex_);
    for (auto retry = retries_.begin(); retry != retries_.end();) {
      if (retry->second.deadline < Clock::now())
        ended.push_back(std::move(retries_.extract(retry++).mapped()));
      else
        ++retry;
    }
    more = sweeping_ = !retries_.empty();
  }
}

}  // namespace hermitfs
