host_sources += files(
  'backend.cpp',
  'crabbox.cpp',
  'crabbox_install.cpp',
  'crabbox_program.cpp',
  'duration.cpp',
  'folder_probe.cpp',
  'local.cpp',
  'openshell.cpp',
  'options.cpp',
  'source.cpp',
  'ssh.cpp',
)
