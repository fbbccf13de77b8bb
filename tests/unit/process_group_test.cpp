#include "agent/process_group.h"

#include <gtest/gtest.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "base/process.h"

namespace hermitfs {
namespace {

Process start_group_leader() { return std::move(*Process::start({.argv = {"sleep", "600"}}, {})); }

// For the first process of a PID namespace, which can choose the next number.
bool signals_only_the_original_group() {
  Process gone = start_group_leader();
  Process guarded = start_group_leader();
  const ForeignGroup gone_group(gone.pid());
  const ForeignGroup guarded_group(guarded.pid());
  gone.signal(SIGKILL);
  gone.wait(10s);
  std::this_thread::sleep_for(20ms);  // the kernel counts a process's start in hundredths
  std::ofstream("/proc/sys/kernel/ns_last_pid") << gone.pid() - 1;
  Process heir = start_group_leader();
  gone_group.signal(SIGKILL);
  guarded_group.signal(SIGKILL);
  heir.signal(SIGTERM);
  return heir.pid() == gone.pid() && heir.wait(10s) == 128 + SIGTERM &&
         guarded.wait(10s) == 128 + SIGKILL;
}

// It runs this very test again, in a PID namespace.
TEST(ForeignGroupTest, ALaterGroupWithTheSameNumberIsSpared) {
  constexpr int kSpared = 42;
  if (std::getenv("IN_OWN_PID_NAMESPACE") != nullptr)
    ::_exit(signals_only_the_original_group() ? kSpared : 1);
  const Result<ProgramResult> inner = run_program(
      {.argv = {"env", "-uGTEST_TOTAL_SHARDS", "-uGTEST_SHARD_INDEX", "IN_OWN_PID_NAMESPACE=1",
                "unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc", *own_path(),
                "--gtest_filter=ForeignGroupTest.*"}});
  ASSERT_TRUE(inner);
  EXPECT_EQ(inner->status, kSpared) << inner->err;
}

}  // namespace
}  // namespace hermitfs
