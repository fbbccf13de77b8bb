#pragma once

#include <memory>
#include <string>
#include <vector>

#include "command.h"

namespace hermitfs {

struct CommandEntry {
  const char* name;
  std::unique_ptr<Command> (*make)();
  const char* summary;
};

// Parses `words`, which lack the program's name, and runs the command that they name. Returns the
// exit status.
int run_command_line(const std::vector<CommandEntry>& commands, std::vector<std::string> words);

}  // namespace hermitfs
