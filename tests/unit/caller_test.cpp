#include "fs/caller.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <limits>

namespace hermitfs {
namespace {

TEST(Caller, WhoseStatusCannotBeReadHasStoppedOnlyIfItIsGone) {
  EXPECT_TRUE(is_told_to_stop(std::numeric_limits<pid_t>::max()));
  EXPECT_FALSE(is_told_to_stop(0));

  rlimit usual{};
  ASSERT_EQ(::getrlimit(RLIMIT_NOFILE, &usual), 0);
  const rlimit none{0, usual.rlim_max};
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &none), 0);
  const bool stopped = is_told_to_stop(::gettid());
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &usual), 0);
  EXPECT_FALSE(stopped);
}

}  // namespace
}  // namespace hermitfs
