host_sources += files(
  'commands.cpp',
)
