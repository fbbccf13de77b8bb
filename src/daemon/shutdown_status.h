#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <vector>

#include "base/result.h"
#include "daemon/progress_sink.h"

namespace hermitfs {

// How a mount's last work goes, for any number of `unmount` commands to follow. It never waits for
// them.
class ShutdownStatus final : public ProgressSink {
 public:
  void notice(const std::string& text) override;
  void progress(const ctl::Progress& progress) override;
  // `outcome` is the exit status.
  void conclude(Result<int> outcome);

  // Tells `follower` all of the above, and returns the outcome.
  Result<int> follow(ProgressSink& follower);

 private:
  std::mutex mutex_;  // guards the rest
  std::condition_variable changed_;
  std::vector<std::string> notices_;
  std::optional<ctl::Progress> progress_;
  std::optional<Result<int>> outcome_;
};

}  // namespace hermitfs
