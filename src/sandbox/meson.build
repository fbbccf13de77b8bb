host_sources += files(
  'locks.cpp',
  'openclaw.cpp',
  'openclaw_scope.cpp',
  'preparation.cpp',
  'recorded_settings.cpp',
  'registry.cpp',
  'removal.cpp',
  'sandbox.cpp',
  'saved_work.cpp',
  'settings.cpp',
)
