agent_main = files('hermitfs-agent/main.cpp')
cli_sources = files(
  'hermitfs/background.cpp',
  'hermitfs/command_line.cpp',
  'hermitfs/console.cpp',
  'hermitfs/doctor_command.cpp',
  'hermitfs/doctor_report.cpp',
  'hermitfs/exec_client.cpp',
  'hermitfs/exec_command.cpp',
  'hermitfs/forward_client.cpp',
  'hermitfs/forward_command.cpp',
  'hermitfs/job_commands.cpp',
  'hermitfs/explain_paths.cpp',
  'hermitfs/list_commands.cpp',
  'hermitfs/live_trial.cpp',
  'hermitfs/main.cpp',
  'hermitfs/mount_command.cpp',
  'hermitfs/pager.cpp',
  'hermitfs/path_arguments.cpp',
  'hermitfs/remote_helper.cpp',
  'hermitfs/removal_commands.cpp',
    'hermitfs/restore_flag.cpp',
  'hermitfs/review_commands.cpp',
  'hermitfs/sandbox_report.cpp',
  'hermitfs/settings_flags.cpp',
  'hermitfs/state_checks.cpp',
  'hermitfs/status_command.cpp',
  'hermitfs/sync_commands.cpp',
  'hermitfs/throwaway_sandbox.cpp',
  'hermitfs/unmount_command.cpp',
)

subdir('openclaw-plugin')
subdir('share')
