host_sources += files(
  'bootstrap.cpp',
  'cli_output.cpp',
  'process_channel.cpp',
  'shell_handshake.cpp',
  'ssh_config.cpp',
  'ssh_session.cpp',
  'ssh_terminal.cpp',
  'ssh_transport.cpp',
)
