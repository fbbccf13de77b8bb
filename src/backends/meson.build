host_sources += files(
  'backend.cpp',
  'command.cpp',
  'crabbox/cli.cpp',
  'crabbox/crabbox.cpp',
  'local.cpp',
  'openshell/descriptor.cpp',
  'openshell/openshell.cpp',
  'options.cpp',
  'record.cpp',
  'setting_checks.cpp',
  'shell_backend.cpp',
  'ssh.cpp',
)
