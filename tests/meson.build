unit_sources = files(
  'unit/codec_test.cpp',
)

unit_tests = executable(
  'unit-tests',
  unit_sources,
  dependencies: [host_dep, agent_dep, dependency('gtest', main: true)],
  build_by_default: false,
)
test('unit', unit_tests, timeout: 600)

executable('relay', 'rig/relay.cpp', dependencies: dependency('threads'))
