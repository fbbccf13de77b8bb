#pragma once

// A command with its arguments, as one text that no shell ever reads.

#include <string>
#include <vector>

#include "backends/options.h"

namespace hermitfs {

// Splits at blanks, and honours quotes and backslashes as a POSIX shell does. No other character is
// special, so nothing is expanded. There is at least one word, or else EINVAL.
Result<std::vector<std::string>> split_command(const Settings::Text& command);

// The reverse, which a shell would read in the same way. Only words that need it are quoted.
std::string join_command(const std::vector<std::string>& words);

}  // namespace hermitfs
