host_sources += files(
  'callbacks.cpp',
  'caller.cpp',
  'file_locks.cpp',
  'filesystem.cpp',
  'invalidator.cpp',
  'mount.cpp',
  'node_table.cpp',
  'retries.cpp',
  'saves.cpp',
)
