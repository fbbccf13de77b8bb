#include "history/copier.h"

#include <spdlog/spdlog.h>

#include "base/interrupt.h"
#include "history/versions.h"

namespace hermitfs::history {
namespace {

constexpr auto kYieldTime = 300ms;
constexpr size_t kCopiedAtOnce = 32;
// A large file is copied once it has been left alone for this long.
constexpr std::chrono::nanoseconds kQuietTime = 10s;

}  // namespace

Copier::Copier(History& history, std::shared_ptr<PinnedTree> workspace, OnLacking on_lacking)
    : history_(history),
      workspace_(std::move(workspace)),
      on_lacking_(std::move(on_lacking)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void Copier::copy_soon(const PathSet& paths) {
  if (paths.empty()) return;
  const Lock lock(mutex_);
  queue_.insert(paths.begin(), paths.end());
  woken_.notify_all();
}

void Copier::yield() {
  const Lock lock(mutex_);
  not_before_ = Clock::now() + kYieldTime;
}

void Copier::run(const std::stop_token& stop) {
  const InterruptScope scope([&] { return stop.stop_requested(); });
  const std::stop_callback wake(stop, [this] {
    const Lock lock(mutex_);
    stopping_ = true;
    woken_.notify_all();
  });
  for (Status copied = copy_all(); !stop.stop_requested(); copied = copy_queued())
    if (!copied && !lacks_room(copied.code()))
      spdlog::warn("cannot copy the workspace's files into the history: {}",
                   copied.error().message);
}

Status Copier::await_turn() {
  Lock lock(mutex_);
  while (!stopping_ && Clock::now() < not_before_) woken_.wait_until(lock, not_before_);
  return InterruptScope::check();
}

Status Copier::copy(Nodes& versions) {
  TRY(await_turn());
  Nodes quiet;
  for (const auto& [path, node] : std::exchange(versions, {})) {
    const Result<Attr> attr = node.size >= sync::kLargeFile ? workspace_->stat(path) : Attr();
    const int64_t age_ns = wall_clock_ns() - (attr ? attr->ctime_ns : 0);
    if (age_ns < 0 || age_ns > kQuietTime.count()) {
      quiet.emplace(path, node);
    } else {
      const Lock lock(mutex_);
      busy_.insert(path);
    }
  }
  TRY(history_.make_room(0, Need::kCopy));
  Nodes lacking = TRY(copy_from_workspace(history_, *workspace_, quiet, Need::kCopy));
  if (on_lacking_ && !lacking.empty()) on_lacking_(std::move(lacking));
  return {};
}

Status Copier::copy_all() {
  Nodes versions;
  TRY(history_.paths().for_each({},
                                [&](const RelPath& path, const PathRecord& record) -> Result<bool> {
                                  if (has_bytes(record.newest) && !record.hidden_by)
                                    versions.emplace(path, record.newest);
                                  if (versions.size() == kCopiedAtOnce) TRY(copy(versions));
                                  return true;
                                }));
  return copy(versions);
}

Status Copier::copy_queued() {
  Lock lock(mutex_);
  const auto has_work = [this]() REQUIRES(mutex_) { return stopping_ || !queue_.empty(); };
  if (busy_.empty())
    woken_.wait(lock, has_work);
  else if (!woken_.wait_for(lock, kQuietTime, has_work))
    queue_.merge(std::exchange(busy_, {}));
  const PathSet paths = std::exchange(queue_, {});
  lock.unlock();

  Nodes versions;
  for (const RelPath& path : paths) {
    const PathRecord record = TRY(history_.paths().at(path));
    if (has_bytes(record.newest) && !record.hidden_by) versions.emplace(path, record.newest);
    if (versions.size() == kCopiedAtOnce) TRY(copy(versions));
  }
  return copy(versions);
}

}  // namespace hermitfs::history
