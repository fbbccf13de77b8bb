#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/result.h"
#include "wire/command_messages.h"

namespace hermitfs {

// The jobs that this host has started in one sandbox, and has not yet seen end. The sandbox knows
// their state. This says whether it needs to be asked at all, and keeps each job's words where the
// sandbox cannot change them. It never holds an environment. Any thread or process may use it.
class JobLedger {
 public:
  // `state_folder` is the sandbox's own.
  explicit JobLedger(const std::string& state_folder) : folder_(state_folder + "/jobs") {}

  Status add(JobId job, const std::vector<std::string>& words) const;
  std::vector<JobId> jobs() const;
  // Removes the job, and returns its words. Nothing if it was taken already.
  std::optional<std::vector<std::string>> take(JobId job) const;

 private:
  std::string path_of(JobId job) const { return folder_ + "/" + format_job_id(job); }

  std::string folder_;
};

}  // namespace hermitfs
