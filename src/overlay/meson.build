host_sources += files(
  'identities.cpp',
  'kept_entries.cpp',
  'mirror_mount.cpp',
  'moves.cpp',
  'overlay_events.cpp',
  'overlay_file.cpp',
  'overlay_tree.cpp',
  'router.cpp',
  'sandbox_entries.cpp',
  'sandbox_names.cpp',
  'sides.cpp',
  'staging.cpp',
)
