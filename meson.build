project(
  'hermitfs',
  'cpp',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=1.0.0',
  default_options: ['cpp_std=gnu++20', 'optimization=2', 'debug=false', 'warning_level=2', 'werror=true',
                    'b_staticpic=false'],
)

add_project_arguments(
  '-DFUSE_USE_VERSION=312',
  '-DHERMITFS_VERSION="@0@"'.format(meson.project_version()),
  '-Wno-missing-field-initializers',
  '-ffunction-sections',
  '-fPIE',
  language: 'cpp',
)

src = include_directories('src')
static_libraries = [
  dependency('threads'),
  dependency('libzstd', static: true),
  dependency('libxxhash', static: true),
]
host_libraries = [
  dependency('fmt'),
  dependency('fuse3', version: '>=3.12'),
  dependency('libarchive'),
  dependency('libcrypto'),
  dependency('libssh2'),
  dependency('nlohmann_json'),
  dependency('spdlog'),
  dependency('sqlite3'),
]

# Each folder adds its files to these lists. What the agent links may use only `static_libraries`.
shared_sources = []
agent_sources = []
host_sources = []
subdir('src/base')
subdir('src/tree')
subdir('src/wire')
subdir('src/fs')
subdir('src/sync')
subdir('src/agent')
subdir('src/remote')
subdir('src/backends')
subdir('src/daemon')

shared_dep = declare_dependency(
  link_with: static_library('shared', shared_sources, include_directories: src, dependencies: static_libraries),
  include_directories: src,
  dependencies: static_libraries,
)
agent_dep = declare_dependency(
  link_with: static_library('agent', agent_sources, dependencies: shared_dep),
  dependencies: shared_dep,
)
host_dep = declare_dependency(
  link_with: static_library('host', host_sources, dependencies: [shared_dep, host_libraries]),
  dependencies: [shared_dep, host_libraries],
)

subdir('tools')
if cli_sources.length() > 0
  hermitfs = executable('hermitfs', cli_sources, dependencies: host_dep)
endif
agent = executable(
  'hermitfs-agent-' + host_machine.cpu_family(),
  agent_main,
  dependencies: agent_dep,
  link_args: ['-static', '-s', '-Wl,--gc-sections'],
)

subdir('tests')
