#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "base/clock.h"
#include "base/worker.h"
#include "fs/node_table.h"

namespace hermitfs {

// The threads whose call has just met ESTALE. The kernel walks the path again, but only once, and a
// file that is replaced often would be gone that time too. So the second walk's lookup opens the
// file, and the rest of that call is answered from there. A second walk never meets ESTALE for a
// node that is gone, but what a local disk would give. Thread-safe.
//
// The kernel does not say when a call is over, so a retry ends once its caller has been silent for
// a while. Time does not count while a slow request is served. That may be the caller's own, or
// another's behind which the kernel makes the caller wait, as for a lookup in the same folder.
class StaleRetries {
 public:
  struct Held {
    NodeId node = 0;
    Attr attr;
    std::unique_ptr<File> file;
  };

  static constexpr auto kTick = 200ms;
  // A retry ends after this many ticks without a request.
  static constexpr int kSilentTicks = 5;
  // Or after this many behind slow requests, since a wait for a file's lock may never end.
  static constexpr int kStalledTicks = 300;
  // Only this many requests prolong it, so that it does not cover a busy caller's later calls.
  static constexpr int kWalkRequests = 128;

  // Lives while a request of the caller's is served.
  class Request {
   public:
    Request(StaleRetries& retries, pid_t caller);
    Request(const Request&) = delete;
    Request& operator=(const Request&) = delete;
    ~Request();

   private:
    StaleRetries& retries_;
    const pid_t caller_;
    uint64_t began_ = 0;  // in ticks
  };

  // Unless `ticking`, only tick() makes time pass.
  explicit StaleRetries(bool ticking = true) : ticking_(ticking) {}

  // False once no retry is left.
  bool tick();
  // `stale` is the node that gave ESTALE.
  void begin(pid_t caller, NodeId stale);
  bool is_retrying(pid_t caller);
  // Records a lookup. False, with no effect, if the caller is not retrying.
  bool looked_up(pid_t caller, NodeId node, const RelPath& path);
  // Whether the caller can have reached `node` by no outdated name: the second walk has just looked
  // it up, or has come to the same node again, and so starts there.
  bool is_revalidated(pid_t caller, NodeId node);
  // The path of the second walk's latest lookup, if that gave `node`.
  std::optional<RelPath> path_to(pid_t caller, NodeId node);
  // After a barrier no earlier lookup counts.
  void forget_lookups();
  // For the lookup of a file: whether it belongs to a second walk. One that follows a question
  // about the held file belongs to the caller's next call, and ends the retry.
  bool continues(pid_t caller);
  // No effect if the caller is not retrying.
  void hold(pid_t caller, Held held);
  // Nothing unless `node` is held for the caller.
  std::optional<Attr> attributes(pid_t caller, NodeId node);
  // Ends the retry. Null unless `node` was held for the caller.
  std::unique_ptr<File> finish(pid_t caller, NodeId node);

 private:
  struct Retry {
    int silent_ticks = 0;
    int requests = 0;
    int stalled_ticks = 0;
    Held held;
    bool asked = false;  // for the held file's attributes
    std::unordered_set<NodeId> revalidated;
    NodeId latest = 0;
    RelPath latest_path;
  };

  const bool ticking_;
  Mutex mutex_;  // no file is closed under it, as closing calls the Tree
  std::unordered_map<pid_t, Retry> retries_ GUARDED_BY(mutex_);
  bool sweeping_ GUARDED_BY(mutex_) = false;
  uint64_t ticks_ GUARDED_BY(mutex_) = 0;
  // The requests being served: those that began since the last tick, and the others.
  int new_requests_ GUARDED_BY(mutex_) = 0;
  int slow_requests_ GUARDED_BY(mutex_) = 0;
  Worker sweeper_;
};

}  // namespace hermitfs
