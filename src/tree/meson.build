shared_sources += files(
  'attr.cpp',
  'disk_file.cpp',
  'ownership.cpp',
  'pinned_tree.cpp',
  'temp_entry.cpp',
  'tree_walk.cpp',
  'watcher.cpp',
  'xattrs.cpp',
)
host_sources += files('workspace_events.cpp')
host_sources += files('write_listener.cpp')
