shared_sources += files(
  'atomic_file.cpp',
  'blocks.cpp',
  'digest.cpp',
  'interrupt.cpp',
  'io.cpp',
  'process.cpp',
  'rel_path.cpp',
  'result.cpp',
  'text.cpp',
  'unix_socket.cpp',
  'worker.cpp',
)
host_sources += files(
  'crypto.cpp',
  'damage.cpp',
  'database.cpp',
  'https.cpp',
  'mount_table.cpp',
  'xdg.cpp',
)
