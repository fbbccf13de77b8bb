#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "history/history.h"

namespace hermitfs::history {

// A step is closed once nothing has changed for this long, unless a command is at work on it.
inline constexpr auto kQuietStepTime = std::chrono::seconds(2);
// Nothing stays out of a closed step for longer than this.
inline constexpr auto kLongestOpenStep = std::chrono::minutes(5);

// Closes the steps of the sandbox's changes, each under the name of the command that was running.
// Nobody can tell which of two commands made a change, so those that overlap share their `since`.
class CommandSteps {
 public:
  // The ids of a job's end: of one that this mount has started, and of any other.
  static constexpr uint64_t kJob = 0;
  static constexpr uint64_t kEarlierJob = UINT64_MAX;

  explicit CommandSteps(History& history) : history_(history) {}

  // What `step` holds so far is not this command's. `id` grows with each command, and is never 0.
  Status begin(uint64_t id, const std::vector<std::string>& words, OpenStep& step);
  Status end(uint64_t id, const std::vector<std::string>& words, std::optional<int> status,
             OpenStep& step);
  // The commands that are running go on in a later step.
  Status cut(OpenStep& step);
  bool is_idle() const { return running_.empty(); }

 private:
  struct Running {
    std::vector<std::string> words;
    int64_t since = 0;
    int64_t latest_part = 0;  // the number of a step that was cut off it
  };

  Result<int64_t> close(OpenStep& step);
  Status end_earlier_job(const std::vector<std::string>& words, std::optional<int> status,
                         OpenStep& step);

  History& history_;
  int64_t latest_ = 0;     // the number of the latest step that was closed here
  int64_t unmounted_ = 0;  // of the first, if no command has a part in it
  std::map<uint64_t, Running> running_;
};

}  // namespace hermitfs::history
