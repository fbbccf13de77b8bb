// The program that hermitfs runs in a sandbox. It speaks on stdin and stdout.
// usage: hermitfs-agent STATE_FOLDER
// With --init or --files it is a helper instead: see agent/sandbox_init.h and
// agent/file_tool.h.

#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "agent/agent.h"
#include "agent/file_tool.h"
#include "agent/sandbox_init.h"
#include "agent/services.h"
#include "base/allocator.h"
#include "wire/init_messages.h"

int main(int argc, char** argv) {
  using namespace hermitfs;
  tune_allocator();  // the supervisors inherit it
  const std::string_view first = argc > 1 ? argv[1] : "";
  if (first == kInitFlag && argc == 3) return run_sandbox_init(argv[0], argv[2]);
  if (first == kFileToolFlag) return run_file_tool({argv + 2, argv + argc});
  if (argc != 2) {
    std::fputs("hermitfs-agent " HERMITFS_VERSION ": hermitfs starts this program itself\n",
               stderr);
    return 2;
  }
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGIO, SIG_IGN);    // see sync::has_writer()
  std::signal(SIGCHLD, SIG_DFL);  // if it were ignored, exit statuses would be lost
  raise_open_file_limit();
  Agent agent(STDIN_FILENO, STDOUT_FILENO, argv[1]);
  agent.add(make_seed_service);
  agent.add(make_rescue_service);
  agent.add(make_file_service);
  agent.add(make_command_service);
  agent.add(make_sync_service);
  agent.add(make_forward_service);
  agent.add(make_git_service);
  agent.run();
  return 0;
}
