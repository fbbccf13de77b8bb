agent_sources += files(
  'agent.cpp',
  'rescue_service.cpp',
  'seed_service.cpp',
  'seedbed.cpp',
  'stage.cpp',
  'unpacker.cpp',
  'change_feed.cpp',
  'file_service.cpp',
)
