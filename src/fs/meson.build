host_sources += files(
  'git_checks.cpp',
  'git_folders.cpp',
  'git_guard.cpp',
  'git_keys.cpp',
  'mirror_gate.cpp',
  'mirror_view.cpp',
  'snapshot_file.cpp',
)
