shared_sources += files(
  'attr.cpp',
  'disk_file.cpp',
  'folded_path.cpp',
  'ignore_patterns.cpp',
  'ownership.cpp',
  'pinned_tree.cpp',
  'rules.cpp',
  'symlink_rule.cpp',
  'tree_walk.cpp',
  'watcher.cpp',
)
host_sources += files(
  'git_config.cpp',
  'workspace_rules.cpp',
)
