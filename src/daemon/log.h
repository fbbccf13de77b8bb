#pragma once

#include <string>

#include "base/result.h"

namespace hermitfs {

// From now on spdlog writes to `path` too. The file is kept to a few MiB, with one predecessor.
// Call it before any thread is started.
Status start_log_file(const std::string& path);

// Stops or resumes spdlog's copy on stderr.
void mute_console_log(bool muted);

// Redirects stdin and stdout to /dev/null, and stderr to the log, so that a crash's message is
// kept.
Status redirect_standard_streams(const std::string& log_path);

}  // namespace hermitfs
