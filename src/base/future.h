#pragma once

#include <memory>
#include <optional>

#include "base/interrupt.h"
#include "base/mutex.h"
#include "base/result.h"

namespace hermitfs {

// A result that another thread delivers. Copies share it; one of them may take it.
template <class T>
class Future {
 public:
  void set(Result<T> result) const {
    const Lock lock(state_->mutex);
    state_->result.emplace(std::move(result));
    state_->arrived.notify_all();
  }

  bool ready() const {
    const Lock lock(state_->mutex);
    return state_->result.has_value();
  }

  // EINTR if the thread is interrupted first (see InterruptScope).
  Result<T> take() const {
    Lock lock(state_->mutex);
    TRY(wait_until(state_->arrived, lock,
                   [this]() REQUIRES(state_->mutex) { return state_->result.has_value(); }));
    return std::move(*state_->result);
  }

 private:
  struct State {
    Mutex mutex;
    std::condition_variable arrived;
    std::optional<Result<T>> result GUARDED_BY(mutex);
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

template <class T>
Future<T> ready_future(Result<T> result) {
  Future<T> future;
  future.set(std::move(result));
  return future;
}

}  // namespace hermitfs
