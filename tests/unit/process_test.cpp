#include "base/process.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include <csignal>

#include "base/interrupt.h"
#include "base/io.h"

namespace hermitfs {
namespace {

Program shell_program(const std::string& script) { return {{"sh", "-c", script}}; }

TEST(Process, GivesBothStreamsAndTheStatus) {
  const auto finished =
      run_program({{"/bin/sh", "-c", "echo $A; pwd >&2; exit 3"}, {{"A=b"}}, "/"});
  ASSERT_TRUE(finished);
  EXPECT_EQ(std::tie(finished->status, finished->out, finished->err), std::tuple(3, "b\n", "/\n"));
  EXPECT_EQ(run_program(shell_program("kill -PIPE $$"))->status, 128 + SIGPIPE);
  EXPECT_EQ(run_program({{"no-such-program"}}).code(), ENOENT);
}

TEST(Process, KeepsBoundedOutputWithoutStallingTheChild) {
  const auto finished = run_program(shell_program("head -c 1000000 /dev/zero"), {.keep = 10});
  EXPECT_EQ(std::pair(finished->status, finished->out), std::pair(0, std::string(10, '\0')));
}

TEST(Process, InheritsNoStrayDescriptor) {
  const UniqueFd stray(::fcntl(STDERR_FILENO, F_DUPFD, 50));
  EXPECT_EQ(run_program(shell_program("test -e " + proc_path(stray.get())))->status, 1);
}

TEST(Process, ATimeoutOrAnInterruptionEndsTheWait) {
  EXPECT_EQ(run_program(shell_program("sleep 60"), {.timeout = 10ms}).code(), ETIMEDOUT);
  const InterruptScope scope([] { return true; });
  EXPECT_EQ(run_program(shell_program("sleep 60")).code(), EINTR);
}

TEST(Process, TakesAStubbornChildAndItsGroupWithIt) {
  Pipe pipe = std::move(*Pipe::open());
  {
    const auto child = Process::start(shell_program("trap '' TERM; sleep 600 & echo; wait"),
                                      {-1, pipe.write.get()});
    pipe.write = {};
    char ready = 0;
    ASSERT_EQ(::read(pipe.read.get(), &ready, 1), 1);
  }
  EXPECT_EQ(*read_all(pipe.read.get(), 10), "");  // it would wait for any that survived
}

}  // namespace
}  // namespace hermitfs
