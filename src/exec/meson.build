host_sources += files(
  'command_relay.cpp',
  'commands.cpp',
  'jobs.cpp',
  'remote_command.cpp',
  'forwards.cpp',
  'terminal_relay.cpp',
  'tunnel.cpp',
)
