shared_sources += files(
  'default_rules.cpp',
  'folded_path.cpp',
  'ignore_patterns.cpp',
  'repository.cpp',
  'rules.cpp',
  'symlink_rule.cpp',
  'tree_facts.cpp',
  'verdict.cpp',
)
host_sources += files(
  'git_checks.cpp',
  'git_config.cpp',
  'git_folders.cpp',
  'git_guard.cpp',
  'git_keys.cpp',
  'hidden_settings.cpp',
  'host_repository.cpp',
  'ignore_edits.cpp',
  'rule_inputs.cpp',
  'workspace_rules.cpp',
)
