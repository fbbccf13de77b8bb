#pragma once

// Jobs, as far as they need no caller's streams.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "exec/commands.h"

namespace hermitfs {

JobId new_job_id();
// What format_job_id() gives.
std::optional<JobId> parse_job_id(std::string_view text);

// The words of a command on one printable line, quoted where a shell would need that.
std::string describe_command(const std::vector<std::string>& words);

// Those of the link's workspace, the oldest first, with their times and states within bounds.
Result<std::vector<JobInfo>> list_jobs(Link& link);

// Waits for the command's exit status, and drops its other events.
Result<int> await_exit(RemoteCommand& command);

}  // namespace hermitfs
