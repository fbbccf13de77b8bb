#include <fcntl.h>

#include <csignal>

#include "command_line.h"
#include "commands.h"
#include "fs/notice_helper.h"
#include "fs/replay_helper.h"
#include "remote_helper.h"

int main(int argc, char** argv) {
  using namespace hermitfs;
  if (argc == 2 && argv[1] == kReplayHelperFlag) return run_replay_helper();
  if (argc == 2 && argv[1] == kNoticeHelperFlag) return run_notice_helper();
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGIO, SIG_IGN);  // see sync::has_writer()
  // A standard stream that is closed would otherwise become the next file or socket to be opened.
  for (int fd = 0; fd <= 2; ++fd)
    if (::fcntl(fd, F_GETFD) < 0) ::open("/dev/null", O_RDWR);

  if (std::string_view(argv[0]).ends_with(kRemoteHelperName))
    return run_remote_helper({argv + 1, argv + argc});

  const std::vector<CommandEntry> commands = {
      // A mount
      {"mount", make_mount_command, "Show a sandbox's folder on this machine"},
      {"exec", make_exec_command, "Run a command in a mount's sandbox"},
      {"forward", make_forward_command, "Make a port of the sandbox reachable on localhost"},
      {"status", make_status_command, "Show how a mount is doing"},
      {"unmount", make_unmount_command, "Unmount, and wait for the last sync"},

      // Its jobs
      {"jobs", make_jobs_command, "List the commands that exec --detach started"},
      {"attach", make_attach_command, "Show a job's output, and wait for its exit status"},
      {"kill", make_kill_command, "End a job"},

      // Its files
      {"sync", make_sync_command, "Return once the host and the sandbox agree"},
      {"log", make_log_command, "List the steps that have changed the workspace"},
      {"diff", make_diff_command, "Show what a pull would bring, or what a step changed"},
      {"pull", make_pull_command,
       "Merge the sandbox's changes into the workspace, or another folder"},
      {"push", make_push_command, "Merge the workspace's changes into the sandbox"},
      {"undo", make_undo_command, "Take back a step, or a part of it"},
      {"redo", make_redo_command, "Take back the latest undo"},

      // Sandboxes
      {"list", make_list_command, "List the sandboxes on record, and the work saved from them"},
      {"explain", make_explain_command, "Show a source's settings, and where each came from"},
      {"recreate", make_recreate_command, "Remove a sandbox, so that the next mount starts afresh"},
      {"prune", make_prune_command, "Remove the sandboxes that are idle or old"},
      {"doctor", make_doctor_command, "Check this machine, and a source if one is given"},
  };
  return run_command_line(commands, {argv + 1, argv + argc});
}
