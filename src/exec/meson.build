host_sources += files(
  'command_relay.cpp',
  'commands.cpp',
  'terminal_relay.cpp',
)
