#include <csignal>

#include "command_line.h"
#include "commands.h"

int main(int argc, char** argv) {
  using namespace hermitfs;
  std::signal(SIGPIPE, SIG_IGN);
  // {"name", make_name_command, "What it does"}
  const std::vector<CommandEntry> commands = {
      // A mount

      // Its files

      // Sandboxes
  };
  return run_command_line(commands, {argv + 1, argv + argc});
}
