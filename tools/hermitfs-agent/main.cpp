// The program that hermitfs runs in a sandbox. It speaks on stdin and stdout.
// usage: hermitfs-agent STATE_FOLDER

#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "agent/agent.h"
#include "agent/command_service.h"
#include "agent/file_service.h"
#include "agent/rescue_service.h"
#include "agent/seed_service.h"
#include "agent/sync_service.h"

int main(int argc, char** argv) {
  using namespace hermitfs;
  if (argc != 2) {
    std::fputs("hermitfs-agent " HERMITFS_VERSION ": hermitfs starts this program itself\n",
               stderr);
    return 2;
  }
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  raise_open_file_limit();
  Agent agent(STDIN_FILENO, STDOUT_FILENO, argv[1]);
  agent.add<SeedService>();
  agent.add<RescueService>();
  agent.add<FileService>();
  agent.add<CommandService>();
  agent.add<SyncService>();
  agent.run();
  return 0;
}
