agent_sources += files(
  'agent.cpp',
  'command_process.cpp',
  'command_service.cpp',
  'rescue_service.cpp',
  'running_command.cpp',
  'seed_service.cpp',
  'seedbed.cpp',
  'stage.cpp',
  'sync_service.cpp',
  'unpacker.cpp',
  'change_feed.cpp',
  'file_service.cpp',
)
