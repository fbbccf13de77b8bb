host_sources += files(
  'rescue.cpp',
  'rescue_archive.cpp',
  'rescue_receiver.cpp',
  'seed.cpp',
  'sync_peer.cpp',
)
