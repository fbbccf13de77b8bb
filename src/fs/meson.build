host_sources += files(
  'callbacks.cpp',
  'caller.cpp',
  'file_locks.cpp',
  'filesystem.cpp',
  'invalidator.cpp',
  'mount.cpp',
  'node_table.cpp',
  'save_detector.cpp',
  'stale_retries.cpp',
)
