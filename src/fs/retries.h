#pragma once

#include <sys/types.h>

#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "base/clock.h"
#include "base/worker.h"
#include "fs/node_table.h"

namespace hermitfs {

// The threads whose call has just met ESTALE. The kernel walks the path again, but only once, and a
// file that is replaced often would be gone that time too. So the second walk's lookup opens the
// file, and the rest of that call is answered from there. Any thread may call.
class Retries {
 public:
  struct Held {
    NodeId node = 0;
    Attr attr;
    std::unique_ptr<File> file;
  };

  void begin(pid_t caller);
  // For the lookup of a file: whether it belongs to a second walk. One that follows a question
  // about the held file belongs to the caller's next call, and ends the retry.
  bool continues(pid_t caller);
  void hold(pid_t caller, Held held);
  // Nothing unless `node` is held for the caller.
  std::optional<Attr> attributes(pid_t caller, NodeId node);
  // Ends the retry. Null unless `node` was held for the caller.
  std::unique_ptr<File> finish(pid_t caller, NodeId node);

 private:
  struct Retry {
    Clock::time_point deadline;
    Held held;
    bool asked = false;
  };

  void sweep();

  std::mutex mutex_;  // no file is closed under it, as closing calls the Tree
  std::unordered_map<pid_t, Retry> retries_;
  bool sweeping_ = false;
  Worker sweeper_;
};

}  // namespace hermitfs
