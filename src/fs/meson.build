host_sources += files(
  'callbacks.cpp',
  'caller.cpp',
  'file_locks.cpp',
  'filesystem.cpp',
  'filesystem_renames.cpp',
  'invalidator.cpp',
  'mount.cpp',
  'node_table.cpp',
  'save_detector.cpp',
  'set_id_flag.cpp',
  'stale_retries.cpp',
)
