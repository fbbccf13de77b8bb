shared_sources += files(
  'attr.cpp',
  'pinned_tree.cpp',
  'symlink_rule.cpp',
  'watcher.cpp',
)
