#include <gtest/gtest.h>

#include <filesystem>

#include "backends/command_words.h"
#include "backends/ssh_command.h"
#include "transport/process_channel.h"
#include "transport/shell_handshake.h"
#include "wire/login_gate.h"
#include "workbench.h"

namespace hermitfs {
namespace {

std::string resolved_ssh_command(const std::string& text) {
  Settings::Text command{text, "--ssh-command"};
  const Status resolved = resolve_ssh_command(command);
  return resolved ? join_command(*ssh_command_words(command)) : resolved.error().message;
}

TEST(SshCommand, IsSplitUnlessAllOfItNamesAProgram) {
  Workbench bench;
  bench.write("my tools/it's ssh");
  const std::string program = bench / "my tools/it's ssh";
  std::filesystem::permissions(program, std::filesystem::perms::owner_all);
  EXPECT_EQ(resolved_ssh_command(program), join_command({program}));
  EXPECT_EQ(resolved_ssh_command('"' + program + "\"  -J gate"),
            join_command({program, "-J", "gate"}));
  EXPECT_EQ(resolved_ssh_command("ssh -o 'A=b"),
            "--ssh-command: 'ssh -o 'A=b' has a quote that is not closed");
}

TEST(SshCommand, PathsOutlastAChangeOfFolder) {
  const std::string here = std::filesystem::current_path();
  EXPECT_EQ(resolved_ssh_command("./wrap -i x ssh -i key -i ~/key -F none"),
            join_command({here + "/wrap", "-i", "x", "ssh", "-i", here + "/key", "-i", "~/key",
                          "-F", "none"}));
}

TEST(SshCommand, ForcedOptionsComeBeforeTheUsersButAfterAWrappers) {
  const auto forced = [](std::vector<std::string> words) {
    force_ssh_options(words, {"A=1", "B=2"});
    return join_command(words);
  };
  EXPECT_EQ(forced({"other"}), "other -o A=1 -o B=2");
  EXPECT_EQ(forced({"sshpass", "-e", "/bin/ssh", "-A"}),
            "sshpass -e /bin/ssh -o A=1 -o B=2 -A -a -k -x");
}

struct UnusedChannel final : Channel {
  int read_fd() const override { return -1; }
  int write_fd() const override { return -1; }
};

class LoginGateTest : public testing::Test {
 protected:
  // A dial that would wait gives up.
  int dial_with(int outcome) {
    outcome_ = outcome;
    std::stop_source impatient;
    impatient.request_stop();
    return gate_.dial(impatient.get_token()).code();
  }

  int outcome_ = 0;
  int attempts_ = 0;
  LoginGate gate_{[this](const std::stop_token&) -> Result<std::unique_ptr<Channel>> {
                    ++attempts_;
                    if (outcome_ != 0) return Error{outcome_, "no"};
                    return std::make_unique<UnusedChannel>();
                  },
                  0s};
};

TEST_F(LoginGateTest, StopsAtTheSecondRefusalSinceTheLastLogin) {
  for (const int outcome : {kLoginRefused, 0, kLoginRefused, EHOSTUNREACH, EHOSTUNREACH})
    EXPECT_NE(dial_with(outcome), kLoginRefused);
  EXPECT_EQ(gate_.offer(std::make_unique<UnusedChannel>()).code(), EALREADY);
  EXPECT_EQ(dial_with(kLoginRefused), kLoginRefused);
  EXPECT_EQ(dial_with(0), kLoginRefused);
  EXPECT_TRUE(gate_.needs_login());

  ASSERT_TRUE(gate_.offer(std::make_unique<UnusedChannel>()));
  EXPECT_EQ(dial_with(kLoginRefused), 0);
  EXPECT_EQ(attempts_, 6);
  EXPECT_NE(dial_with(kLoginRefused), kLoginRefused);
}

TEST_F(LoginGateTest, AnUnattendedMountComesBackByItself) {
  dial_with(kUnattendedLoginRefused);
  EXPECT_EQ(dial_with(kUnattendedLoginRefused), kLoginRefused);
  EXPECT_EQ(dial_with(0), 0);
  EXPECT_FALSE(gate_.needs_login());
}

TEST(ShellHandshake, OnlyTheTimeAfterTheLoginCountsForTheShellsStart) {
  const auto run_behind = [](const std::string& login, Clock::duration limit) {
    const auto shell = std::move(*open_process_channel({{"sh", "-c", login}}));
    return run_remote_script(*shell, "true", {.shell_start = limit});
  };
  EXPECT_TRUE(run_behind("echo Password:; sleep 0.7; exec sh", 500ms));
  const Status hung = run_behind("cat >/dev/null", 10ms);
  ASSERT_EQ(hung.code(), ETIMEDOUT);
  EXPECT_NE(hung.error().message.find("~/.bashrc"), std::string::npos);
}

}  // namespace
}  // namespace hermitfs
