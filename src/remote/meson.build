host_sources += files(
  'partial_file.cpp',
  'rescue.cpp',
  'rescue_archive.cpp',
  'rescue_receiver.cpp',
  'seed.cpp',
  'seed_manifest.cpp',
)
