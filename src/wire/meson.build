shared_sources += files(
  'frame.cpp',
)
agent_sources += files(
  'event_loop.cpp',
  'journal.cpp',
  'server.cpp',
)
host_sources += files(
  'control_connection.cpp',
  'link.cpp',
  'link_thread.cpp',
  'window.cpp',
)
