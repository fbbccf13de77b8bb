host_sources += files(
  'command_relay.cpp',
  'commands.cpp',
  'forwards.cpp',
  'terminal_relay.cpp',
  'tunnel.cpp',
)
