shared_sources += files(
  'attr.cpp',
  'disk_file.cpp',
  'folded_path.cpp',
  'ignore_patterns.cpp',
  'ordered_walk.cpp',
  'ownership.cpp',
  'pinned_tree.cpp',
  'rules.cpp',
  'symlink_rule.cpp',
  'watcher.cpp',
)
host_sources += files(
  'git_config.cpp',
  'workspace_rules.cpp',
)
