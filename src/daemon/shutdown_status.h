#pragma once

#include <condition_variable>
#include <optional>
#include <vector>

#include "base/mutex.h"
#include "base/progress_sink.h"
#include "base/result.h"

namespace hermitfs {

// Records the progress and outcome of the daemon's last work, for any number of `unmount` commands.
// The daemon never waits for them.
class ShutdownStatus final : public ProgressSink {
 public:
  void notice(const std::string& text) override;
  void progress(const ProgressUpdate& progress) override;
  // `outcome` is the exit status.
  void finish(Result<int> outcome);

  // Forwards progress to `caller` until finish(), then the notices, and returns the outcome.
  Result<int> await(ProgressSink& caller);

 private:
  Mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::string> notices_ GUARDED_BY(mutex_);
  std::optional<ProgressUpdate> progress_ GUARDED_BY(mutex_);
  std::optional<Result<int>> outcome_ GUARDED_BY(mutex_);
};

}  // namespace hermitfs
