shared_sources += files(
  'event_loop.cpp',
  'frame.cpp',
  'loopback.cpp',
  'socket_mux.cpp',
)
agent_sources += files(
  'journal.cpp',
  'server.cpp',
)
host_sources += files(
  'control_connection.cpp',
  'link.cpp',
  'link_thread.cpp',
  'login_gate.cpp',
  'window.cpp',
)
