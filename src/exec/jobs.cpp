#include "exec/jobs.h"

#include <algorithm>

#include "base/crypto.h"
#include "base/text.h"

namespace hermitfs {

JobId new_job_id() {
  for (;;)
    if (const std::optional<JobId> id = parse_job_id(random_hex(sizeof(JobId)))) return *id;
}

std::optional<JobId> parse_job_id(std::string_view text) {
  const JobId id = static_cast<JobId>(leading_number(text, 16));
  return id != 0 && format_job_id(id) == text ? std::optional(id) : std::nullopt;
}

std::string describe_command(const std::vector<std::string>& words) {
  std::string line;
  for (const std::string& word : words) {
    const bool plain =
        !word.empty() && word.find_first_of(" \t\n\"'\\$`&|;<>()*?[]#~") == word.npos;
    line += (line.empty() ? "" : " ") + (plain ? word : shell_quote(word));
  }
  return printable(line);
}

Result<std::vector<JobInfo>> list_jobs(Link& link) {
  std::vector<JobInfo> jobs = TRY(link.call(msg::ListJobs{}));
  for (JobInfo& job : jobs) {
    job.state = std::min(job.state, JobInfo::State::kLost);
    job.started_ns = std::max<int64_t>(job.started_ns, 0);
    job.ended_ns = std::max<int64_t>(job.ended_ns, 0);
  }
  return jobs;
}

Result<int> await_exit(RemoteCommand& command) {
  for (;;) {
    const RemoteCommand::Event event = TRY(command.next());
    if (const auto* ended = std::get_if<msg::CommandEnded>(&event)) return ended->status;
  }
}

}  // namespace hermitfs
