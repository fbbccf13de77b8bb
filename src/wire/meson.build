shared_sources += files(
  'file_messages.cpp',
  'frame.cpp',
)
agent_sources += files(
  'event_loop.cpp',
  'journal.cpp',
  'server.cpp',
)
host_sources += files(
  'link.cpp',
  'link_core.cpp',
  'window.cpp',
)
