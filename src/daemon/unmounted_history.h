#pragma once

// What can be done with a history alone, while its sandbox is not mounted or is gone.

#include <memory>
#include <optional>
#include <string>

#include "daemon/history_requests.h"

namespace hermitfs {

class UnmountedHistory {
 public:
  // `is_kept` says that it has outlived its sandbox. No mount records there while the result lives.
  static Result<std::unique_ptr<UnmountedHistory>> open(const std::string& folder, bool is_kept);

  // It needs a step, since the sandbox may have more than was recorded.
  Result<HistoryReport> pull(const ctl::Pull& request);
  // It takes back only a pull.
  Result<HistoryReport> undo(ctl::Undo request);

 private:
  UnmountedHistory() = default;
  Result<HistoryReport> finish(history::Operation& operation, const Status& outcome);

  UniqueFd turn_;
  UniqueFd mirror_lock_;
  std::unique_ptr<history::History> history_;
  bool is_mirror_ = false;
  Result<std::shared_ptr<PinnedTree>> workspace_ = Error{ENOENT};
  std::optional<HistoryRequests> requests_;
};

}  // namespace hermitfs
