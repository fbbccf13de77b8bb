#include "fs/request_readers.h"

#include <gtest/gtest.h>

#include <atomic>
#include <future>

namespace hermitfs {
namespace {

class RequestReadersTest : public testing::Test {
 protected:
  static constexpr pid_t kCaller = 7;

  void pass(Clock::duration time) { ticks += time.count(); }

  // Waits for a request that never comes, in polls that each take `each`. Returns their number.
  int count_polls(Clock::duration each = 10us) {
    int polls = 0;
    readers.await_turn(since, [&] { return pass(each), ++polls, false; });
    return polls;
  }

  // Returns whether it polled for that request.
  bool take(pid_t caller) {
    const bool polled = count_polls() > 0;
    since = readers.took(caller);
    return polled;
  }

  void begin_streak() {
    for (int i = 0; i < RequestReaders::kStreakLength; ++i) ASSERT_FALSE(take(kCaller));
  }

  // Another thread comes to read while this one does. Returns once it has found that out.
  std::future<void> park_another() {
    const int before = clock_reads;
    auto turn =
        std::async(std::launch::async, [this] { readers.await_turn({}, [] { return true; }); });
    while (clock_reads == before) std::this_thread::yield();
    return turn;
  }

  std::atomic<Clock::rep> ticks = 0;
  std::atomic<int> clock_reads = 0;
  RequestReaders readers{[this] {
    ++clock_reads;
    return Clock::time_point(Clock::duration(ticks));
  }};
  DueTime since;
};

TEST_F(RequestReadersTest, OnlyAStreakIsPolledForAndOnlyBriefly) {
  begin_streak();
  EXPECT_EQ(count_polls(), RequestReaders::kPollTime / 10us);
}

TEST_F(RequestReadersTest, AnotherCallerEndsAStreakButTheKernelDoesNot) {
  begin_streak();
  take(0);
  EXPECT_TRUE(take(kCaller + 1));
  EXPECT_FALSE(take(kCaller));
}

// The kernel gives 0 for each thread of another PID namespace.
TEST_F(RequestReadersTest, UnknownCallersStartNoStreak) {
  for (int i = 0; i < 2 * RequestReaders::kStreakLength; ++i) EXPECT_FALSE(take(0));
}

TEST_F(RequestReadersTest, ASlowRequestEndsAStreak) {
  begin_streak();
  pass(2 * RequestReaders::kSlowRequest);
  EXPECT_FALSE(take(kCaller));
}

TEST_F(RequestReadersTest, PollingPausesOnABusyCore) {
  begin_streak();
  EXPECT_EQ(count_polls(2 * RequestReaders::kSlowRequest), 1);
  since = readers.took(kCaller);
  EXPECT_EQ(count_polls(), 0);
  pass(RequestReaders::kPollPause);
  since = readers.took(kCaller);
  EXPECT_TRUE(take(kCaller));
}

TEST_F(RequestReadersTest, AParkedThreadTakesOverFromOneThatIsStuckInARequest) {
  begin_streak();
  count_polls();
  pass(1min);  // the mount is idle, so that no thread stands by
  const std::future<void> turn = park_another();
  readers.took(kCaller);
  EXPECT_EQ(turn.wait_for(5ms), std::future_status::timeout);
  pass(RequestReaders::kSlowRequest);
  EXPECT_EQ(turn.wait_for(1min), std::future_status::ready);
}

TEST_F(RequestReadersTest, AParkedThreadTakesOverAtOnceForAnotherCaller) {
  begin_streak();
  count_polls();
  const std::future<void> turn = park_another();
  readers.took(kCaller + 1);
  EXPECT_EQ(turn.wait_for(1min), std::future_status::ready);
}

}  // namespace
}  // namespace hermitfs
