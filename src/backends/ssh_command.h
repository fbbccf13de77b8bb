#pragma once

// --ssh-command: ssh with arguments of the user's, perhaps behind a wrapper such as `sshpass`.

#include <string>
#include <vector>

#include "backends/options.h"

namespace hermitfs {

// The program and its arguments. A path with spaces needs no quotes if it stands alone.
Result<std::vector<std::string>> ssh_command_words(const Settings::Text& command);

// Makes the program's path absolute, and those of ssh's flags, since ssh runs in another folder.
Status resolve_ssh_command(Settings::Text& command);

// Adds each KEY=VALUE so that it wins over the arguments that `words` has already.
void force_ssh_options(std::vector<std::string>& words, const std::vector<std::string>& options);

}  // namespace hermitfs
