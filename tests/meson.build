unit_sources = files(
  'unit/caches_test.cpp',
  'unit/caller_test.cpp',
  'unit/change_journal_test.cpp',
  'unit/codec_test.cpp',
  'unit/command_record_test.cpp',
  'unit/commands_test.cpp',
  'unit/events_test.cpp',
  'unit/mount_request_test.cpp',
  'unit/mount_table_test.cpp',
  'unit/inode_table_test.cpp',
  'unit/node_table_test.cpp',
  'unit/link_test.cpp',
  'unit/lying_agent_test.cpp',
  'unit/package_plan_test.cpp',
  'unit/pinned_tree_test.cpp',
  'unit/process_group_test.cpp',
  'unit/process_test.cpp',
  'unit/settings_test.cpp',
  'unit/ssh_login_test.cpp',
  'unit/stale_retries_test.cpp',
  'unit/symlink_rule_test.cpp',
  'unit/tree_walk_test.cpp',
  'unit/tunnel_test.cpp',
  'unit/watch_return_test.cpp',
  'unit/watcher_test.cpp',
  'unit/openclaw_test.cpp',
  'unit/git_config_test.cpp',
  'unit/git_guard_test.cpp',
  'unit/git_ignore_test.cpp',
  'unit/overlay_test.cpp',
  'unit/rescue_test.cpp',
  'unit/rules_test.cpp',
  'unit/seed_test.cpp',
  'unit/history_test.cpp',
  'unit/sync_engine_test.cpp',
  'unit/sync_lying_agent_test.cpp',
  'unit/sync_parts_test.cpp',
  'unit/sync_reconcile_test.cpp',
  'unit/git_parsers_test.cpp',
  'unit/request_readers_test.cpp',
)

# Not a test(), since `meson install` would then compile it.
executable(
  'unit-tests',
  unit_sources,
  cpp_args: '-DHERMITFS_FIXTURES="@0@/fixtures"'.format(meson.current_source_dir()),
  dependencies: [host_dep, agent_dep, dependency('gtest', main: true)],
  override_options: ['optimization=0'], # the code under test stays optimised
  build_by_default: false,
)

executable('relay', 'rig/relay.cpp', dependencies: dependency('threads'), build_by_default: false)

if get_option('fuzzers')
  foreach source : run_command('find', 'fuzz', '-name', '*_fuzz.cpp', check: true).stdout().split()
    executable(fs.stem(source), source, dependencies: [host_dep, agent_dep], link_args: '-fsanitize=fuzzer')
  endforeach
endif
