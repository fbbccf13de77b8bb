#include "fs/stale_retries.h"

#include <gtest/gtest.h>

namespace hermitfs {
namespace {

class StaleRetriesTest : public testing::Test {
 protected:
  static constexpr pid_t kCaller = 7;
  static constexpr NodeId kStale = 3;

  StaleRetriesTest() { retries.begin(kCaller, kStale); }

  void pass(int ticks) {
    for (int tick = 0; tick < ticks; ++tick) retries.tick();
  }

  StaleRetries retries{false};
};

TEST_F(StaleRetriesTest, ASilentCallersRetryEnds) {
  pass(StaleRetries::kSilentTicks);
  EXPECT_TRUE(retries.is_revalidated(kCaller, kStale));
  const StaleRetries::Request of_another(retries, kCaller + 1);
  EXPECT_FALSE(retries.tick());
  EXPECT_FALSE(retries.is_retrying(kCaller));
}

TEST_F(StaleRetriesTest, ASecondWalkMayBeAsSlowAsItLikes) {
  for (int folder = 0; folder < 20; ++folder) {
    pass(StaleRetries::kSilentTicks - 1);
    const StaleRetries::Request lookup(retries, kCaller);
    pass(100);
  }
  EXPECT_TRUE(retries.is_revalidated(kCaller, kStale));
  pass(StaleRetries::kSilentTicks + 1);
  EXPECT_FALSE(retries.is_retrying(kCaller));
}

TEST_F(StaleRetriesTest, ItOutlastsAWaitBehindAnothersRequestButNotOneWithoutEnd) {
  const StaleRetries::Request of_another(retries, kCaller + 1);
  pass(StaleRetries::kStalledTicks);
  EXPECT_TRUE(retries.is_retrying(kCaller));
  pass(2);
  EXPECT_FALSE(retries.is_retrying(kCaller));
}

TEST_F(StaleRetriesTest, ABusyCallerDoesNotKeepItForGood) {
  for (int request = 0; request <= StaleRetries::kWalkRequests + StaleRetries::kSilentTicks;
       ++request) {
    const StaleRetries::Request lookup(retries, kCaller);
    pass(1);
  }
  EXPECT_FALSE(retries.is_retrying(kCaller));
}

}  // namespace
}  // namespace hermitfs
