host_sources += files(
  'content_cache.cpp',
  'disk_cache.cpp',
  'lister.cpp',
  'listing_cache.cpp',
  'prefetcher.cpp',
  'remote_file.cpp',
  'remote_file_read.cpp',
  'remote_tree.cpp',
  'sandbox_image.cpp',
  'write_tracker.cpp',
)
