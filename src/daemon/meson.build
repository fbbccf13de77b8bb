host_sources += files(
  'control.cpp',
  'control_server.cpp',
  'control_socket.cpp',
  'mount_client.cpp',
  'mount_table.cpp',
)
