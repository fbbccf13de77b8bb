host_sources += files(
  'bridge.cpp',
  'bridge_commits.cpp',
  'bridge_setup.cpp',
  'excludes.cpp',
  'fast_forward.cpp',
  'inbound.cpp',
  'kept_commits.cpp',
  'outbound.cpp',
  'pkt_line.cpp',
  'repository.cpp',
  'sandbox_repository.cpp',
  'store.cpp',
)
