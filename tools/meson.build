agent_main = files('hermitfs-agent/main.cpp')
cli_sources = files(
  'hermitfs/command_line.cpp',
  'hermitfs/console.cpp',
  'hermitfs/main.cpp',
)

subdir('openclaw-plugin')
