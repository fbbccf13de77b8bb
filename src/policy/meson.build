shared_sources += files(
  'folded_path.cpp',
  'ignore_patterns.cpp',
  'rules.cpp',
  'symlink_rule.cpp',
)
host_sources += files(
  'git_checks.cpp',
  'git_config.cpp',
  'git_folders.cpp',
  'git_guard.cpp',
  'git_keys.cpp',
  'mirror_policy.cpp',
  'mirror_view.cpp',
  'workspace_rules.cpp',
)
