host_sources += files(
  'job_ledger.cpp',
  'locks.cpp',
  'openclaw.cpp',
  'openclaw_scope.cpp',
  'preparation.cpp',
  'recorded_settings.cpp',
  'registry.cpp',
  'removal.cpp',
  'running_jobs.cpp',
  'sandbox.cpp',
  'saved_work.cpp',
  'settings.cpp',
)
