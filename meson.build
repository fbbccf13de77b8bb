project(
  'hermitfs',
  'cpp',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=1.0.0',
  default_options: [
    'b_staticpic=false',
    'cpp_std=gnu++20',
    'debug=false',
    'optimization=2',
    'unity=on',
    'unity_size=16',
    'warning_level=2',
  ],
)

add_project_arguments(
  '-DFUSE_USE_VERSION=312',
  '-DHERMITFS_VERSION="@0@"'.format(meson.project_version()),
  '-Wno-missing-field-initializers',
  '-ffunction-sections',
  '-fPIE',
  language: 'cpp',
)
if meson.get_compiler('cpp').get_id() == 'clang'
  add_project_arguments('-Wthread-safety', language: 'cpp') # checks base/mutex.h's annotations
endif
if get_option('fuzzers')
  add_project_arguments('-fsanitize=fuzzer-no-link', language: 'cpp')
endif

src = include_directories('src')
static_libraries = [
  dependency('threads'),
  dependency('libzstd', static: true),
  dependency('libxxhash', static: true),
]

# Each folder adds its files to these lists. What the agent links may use only `static_libraries`.
shared_sources = []
agent_sources = []
host_sources = []
subdir('src/base')
subdir('src/tree')
subdir('src/policy')
subdir('src/fs')
subdir('src/sync')
subdir('src/history')
subdir('src/wire')
subdir('src/agent')
subdir('src/remotefs')
subdir('src/remotesync')
subdir('src/overlay')
subdir('src/git')
subdir('src/exec')
subdir('src/transport')
subdir('src/backends')
subdir('src/sandbox')
subdir('src/daemon')
subdir('tools')

shared_dep = declare_dependency(
  link_with: static_library('shared', shared_sources, include_directories: src, dependencies: static_libraries),
  include_directories: src,
  dependencies: static_libraries,
)
agent_dep = declare_dependency(
  link_with: static_library('agent', agent_sources, dependencies: shared_dep),
  dependencies: shared_dep,
)

# hermitfs looks for its agents relative to itself, so an installation can be moved.
fs = import('fs')
agent_folder = fs.parent(get_option('bindir')) / 'libexec/hermitfs'
agent_cpus = [host_machine.cpu_family()]
executable(
  'hermitfs-agent-' + host_machine.cpu_family(),
  agent_main,
  dependencies: agent_dep,
  # A sanitizer's runtime cannot be linked statically.
  link_args: ['-Wl,--gc-sections'] + (get_option('b_sanitize') == 'none' ? ['-static', '-s'] : []),
  install: true,
  install_dir: agent_folder,
)
if get_option('agent_only')
  subdir_done()
endif

# The other CPU's agent comes from a nested build, since one build has one target machine.
cross_cpu = host_machine.cpu_family() == 'aarch64' ? 'x86_64' : 'aarch64'
cross_root = get_option('cross_root')
if (find_program(cross_cpu + '-linux-gnu-g++', required: false).found()
    and fs.exists(cross_root / 'usr/lib' / cross_cpu + '-linux-gnu/libzstd.a')
    and fs.exists(cross_root / 'usr/lib' / cross_cpu + '-linux-gnu/libxxhash.a'))
  agent_cpus += cross_cpu
  custom_target(
    output: 'hermitfs-agent-' + cross_cpu,
    command: [find_program('tools/lib/cross-agent'), cross_cpu, cross_root, '@OUTPUT@'],
    build_always_stale: true,
    console: true,
    install: true,
    install_dir: agent_folder,
  )
endif
summary('Agents', ' '.join(agent_cpus))

# Only libarchive's tar and gzip code is used, and the linker drops the rest. The shared library would
# load XML and Unicode ones at every `exec`, which is a twentieth of that command's time.
libarchive = dependency('libarchive')
if get_option('b_sanitize') == 'none'
  libarchive = declare_dependency(
    dependencies: [meson.get_compiler('cpp').find_library('archive', static: true), dependency('zlib')],
    link_args: '-Wl,--gc-sections',
  )
endif

host_libraries = [
  dependency('fmt'),
  dependency('fuse3', version: '>=3.14'),
  libarchive,
  dependency('libcrypto'),
  dependency('libcurl', version: '>=7.85').partial_dependency(compile_args: true), # loaded on first use
  dependency('libgit2', version: '>=1.5').partial_dependency(compile_args: true), # likewise
  dependency('libssh2'),
  dependency('mount').partial_dependency(link_args: true, links: true),
  dependency('nlohmann_json'),
  dependency('spdlog'),
  dependency('sqlite3'),
]
host_dep = declare_dependency(
  link_with: static_library('host', host_sources, dependencies: [shared_dep, host_libraries]),
  dependencies: [shared_dep, host_libraries],
)
hermitfs = executable('hermitfs', cli_sources, dependencies: host_dep, install: true)

# Git finds the helper for hermitfs:: addresses by this name, which the same program answers to.
custom_target(
  output: 'git-remote-hermitfs',
  command: ['ln', '-sf', 'hermitfs', '@OUTPUT@'],
  depends: hermitfs,
  build_by_default: true,
)
install_symlink('git-remote-hermitfs', pointing_to: 'hermitfs', install_dir: get_option('bindir'))

if get_option('tests') and dependency('gtest', main: true, required: false).found()
  subdir('tests')
endif
