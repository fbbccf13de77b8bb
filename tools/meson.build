agent_main = files('hermitfs-agent/main.cpp')
cli_sources = files(
)
