host_sources += files(
  'block_cache.cpp',
  'cache_updater.cpp',
  'disk_cache.cpp',
  'file_client.cpp',
  'inode_table.cpp',
  'lister.cpp',
  'open_files.cpp',
  'prefetcher.cpp',
  'remote_file.cpp',
  'remote_file_read.cpp',
  'remote_tree.cpp',
  'write_tracker.cpp',
)
