#pragma once

// From the command line to Settings: apply each flag, then call resolve_settings() with SOURCE.

#include <string>

#include "backends/options.h"

namespace hermitfs {

// The common option or backend's option of that name; null if there is none.
const Option* find_option(std::string_view name);

// Sets the option of that name, for every backend that has it. The error names `origin`.
Status apply_option(Settings& settings, std::string_view name, const std::string& text,
                    const std::string& origin);

// Offers a -o KEY=VALUE to the backends. False if none knows KEY.
Result<bool> apply_backend_mount_option(Settings& settings, const std::string& option);

// Every form of SOURCE, as a list in a sentence.
std::string source_syntax();

// Sets the backend and whatever else SOURCE says, unchecked.
Status apply_source(Settings& settings, const std::string& source);

// Applies SOURCE unless it is empty, fills in what follows from the rest, makes host paths
// absolute, and checks the whole. It changes nothing on disk. EINVAL means a mistake in usage.
Status resolve_settings(Settings& settings, const std::string& source);

}  // namespace hermitfs
