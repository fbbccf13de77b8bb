host_sources += files(
  'mirror_mount.cpp',
)
