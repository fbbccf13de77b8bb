shared_sources += files(
  'digest.cpp',
  'interrupt.cpp',
  'io.cpp',
  'rel_path.cpp',
  'result.cpp',
  'text.cpp',
  'worker.cpp',
)
host_sources += files(
  'crypto.cpp',
  'database.cpp',
)
