agent_sources += files(
  'agent.cpp',
)
