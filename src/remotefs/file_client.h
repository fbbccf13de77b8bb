#pragma once

#include <deque>

#include "base/mutex.h"
#include "wire/link.h"

namespace hermitfs {

// Sends the file service's requests for callers that hold `mutex`, and runs each reply's callback
// with `mutex` held. send() only queues, which fixes the order. flush() then encodes and compresses
// with the lock released.
class FileClient {
 public:
  FileClient(Link& link, Mutex& mutex) : link_(link), mutex_(mutex) {}

  // `done` runs exactly once, unless this returns an error.
  template <class Request, class Callback>
  Status send(Request request, Callback done, Permit credit = nullptr) {
    TRY(link_.admit());
    enqueue(std::move(request), std::move(done), {.credit = std::move(credit)});
    return {};
  }
  // See SendOptions::lasting.
  template <class Request, class Callback>
  void send_lasting(Request request, Callback done, Permit credit) {
    ++lasting_;
    const auto count = [this, done = std::move(done)](Result<typename Request::Reply> reply) {
      --lasting_;
      std::invoke(done, std::move(reply));
    };
    enqueue(std::move(request), count, {.credit = std::move(credit), .lasting = true});
  }

  // Sends `request`, and waits for what `take(reply, abandoned)` makes of the reply. That runs even
  // if the caller has abandoned the wait with EINTR.
  template <class Request, class Take>
  auto call(Lock& lock, Request request, Take take) {
    using Reply = Result<typename Request::Reply>;
    using Outcome = std::invoke_result_t<Take, Reply, bool>;
    const auto outcome = std::make_shared<std::optional<Outcome>>();
    Status status = send(std::move(request), [outcome, take](Reply reply) {
      *outcome = std::invoke(take, std::move(reply), outcome->has_value());
    });
    if (status) status = wait(lock, [&] { return outcome->has_value(); });
    if (!status) *outcome = status.error();
    return Outcome(**outcome);
  }
  template <class Request>
  auto call(Lock& lock, Request request) {
    return call(lock, std::move(request), [](auto reply, bool) { return reply; });
  }

  // How many requests were queued so far.
  uint64_t queued() const { return queued_; }
  // Returns once the Link has them all.
  void flush(std::unique_lock<std::mutex>& lock);
  // Waits for replies until `ready`, which counts as a round trip. EINTR if interrupted first, and
  // the link's error if it is down while a lasting request is unanswered.
  Status wait(std::unique_lock<std::mutex>& lock, const std::function<bool()>& ready);
  // Has every wait() check again.
  void notify() { answered_.notify_all(); }
  // Runs slow work with the lock released, and what is queued on its way.
  void unlocked(std::unique_lock<std::mutex>& lock, const std::function<void()>& work);

 private:
  struct Outgoing {
    std::function<Status()> submit;
    std::function<void(Error)> fail;
  };

  template <class Request, class Callback>
  void enqueue(Request request, Callback done, SendOptions options) {
    auto submit = [this, request = std::move(request), done,
                   options = std::move(options)]() mutable {
      const auto on_reply = [this, done](Result<typename Request::Reply> reply) {
        Lock lock(mutex_);
        const uint64_t before = queued_;
        std::invoke(done, std::move(reply));  // hides from clang a lock that it cannot match
        answered_.notify_all();
        if (queued_ != before) flush(lock);
      };
      return link_.send(request, on_reply, std::move(options));
    };
    outbox_.push_back({std::move(submit), std::move(done)});
    ++queued_;
  }

  Link& link_;
  Mutex& mutex_;  // guards the rest
  std::condition_variable answered_;
  std::condition_variable submitted_;
  std::deque<Outgoing> outbox_;  // the first one stays while it is being submitted
  uint64_t queued_ = 0;
  size_t lasting_ = 0;  // that are unanswered
  bool submitting_ = false;
};

}  // namespace hermitfs
