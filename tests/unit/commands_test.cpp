#include "exec/commands.h"

#include <gtest/gtest.h>

#include "exec/jobs.h"
#include "scripted_agent.h"

namespace hermitfs {
namespace {

using CommandOutcome = msg::CommandEnded::Outcome;

class LyingCommandTest : public testing::Test {
 protected:
  using Answer = std::function<void(ScriptedAgent&, uint64_t id)>;

  ~LyingCommandTest() override { close(); }

  void close() {
    if (link_) link_->close();
    command_.reset();
    commands_.reset();
  }

  void start(const Answer& answer) {
    close();
    const auto script = [answer](ScriptedAgent& agent, const Frame& request) {
      agent.reply(request.id, Done{});
      if (request.method == msg::StartCommand::kMethod)
        answer(agent, decode<msg::StartCommand>(request.payload)->follow.id);
    };
    link_.emplace(LinkOptions{.dial = ScriptedAgent::dialer(script)});
    commands_.emplace(*link_);
    EXPECT_TRUE(link_->open());
    command_ = *commands_->add({.spec = CommandSpec{{"true"}}, .wants_output = true});
    EXPECT_TRUE(command_->start(link_->connection()));
  }

  // Nobody reads the output until the agent has been refused. Returns how much output was kept.
  size_t expect_refused(const Answer& answer, const std::string& why) {
    start(answer);
    for (int i = 0; i < 2000 && link_->status().problem.empty(); ++i)
      std::this_thread::sleep_for(10ms);
    EXPECT_NE(link_->status().problem.find(why), std::string::npos) << link_->status().problem;
    size_t kept = 0;
    while (const Result<RemoteCommand::Event> event = command_->next())
      kept += std::holds_alternative<msg::CommandOutput>(*event) ? 1 : 0;
    return kept;
  }

  template <class Event>
  void expect_refused_event(Event event, const std::string& why) {
    const auto answer = [event](ScriptedAgent& agent, uint64_t id) {
      Event addressed = event;
      addressed.id += id;
      agent.emit(addressed);
    };
    expect_refused(answer, why);
  }

  std::optional<Link> link_;
  std::optional<Commands> commands_;
  std::shared_ptr<RemoteCommand> command_;
};

TEST_F(LyingCommandTest, AFloodOfOutputStopsAtTheCredit) {
  for (const size_t size : {size_t{0}, size_t{1}, kPieceSize}) {
    const size_t kept = expect_refused(
        [size](ScriptedAgent& agent, uint64_t id) {
          msg::CommandOutput output{.id = id, .data = std::string(size, 'x')};
          while (agent.emit(output)) output.offset += size;
        },
        "past its credit");
    EXPECT_EQ(kept, link_->window() / (size + kOutputPieceCost));
  }
}

TEST_F(LyingCommandTest, WhatCannotBeTrueIsRefused) {
  expect_refused_event(msg::CommandEnded{.id = 1}, "not running");
  expect_refused_event(msg::CommandProgress{.serial = 1}, "never sent");
  expect_refused_event(msg::CommandProgress{.input_taken = 1}, "never sent");
  expect_refused_event(msg::CommandOutput{.stream = static_cast<OutputStream>(7)},
                       "unknown stream");
  expect_refused_event(msg::CommandOutput{.offset = 1, .data = "x"}, "out of order");
  expect_refused_event(msg::CommandEnded{.outcome = CommandOutcome::kNeverArrived},
                       "never to have");
}

TEST_F(LyingCommandTest, AProblemIsShortAndCannotSteerATerminal) {
  start([](ScriptedAgent& agent, uint64_t id) {
    agent.emit(msg::CommandEnded{id, {}, 127, "\x1b[2J" + std::string(1 << 20, 'x')});
  });
  const std::string problem = std::get<msg::CommandEnded>(*command_->next()).problem;
  EXPECT_TRUE(problem.starts_with("\\x1b[2J"));
  EXPECT_LT(problem.size(), 2000U);
}

TEST_F(LyingCommandTest, AnExitWithOutputMissingIsAFailure) {
  start([](ScriptedAgent& agent, uint64_t id) {
    agent.emit(msg::CommandEnded{.id = id, .output_size = 5});
  });
  EXPECT_EQ(await_exit(*command_).code(), EIO);
}

TEST_F(LyingCommandTest, ACommandPastTheLimitIsNotSent) {
  start([](auto&, auto) {});
  const CommandSpec spec{.argv = {std::string(kMaxMessageSize, 'x')}};
  EXPECT_EQ(commands_->add({.spec = spec}).code(), E2BIG);
}

TEST(JobsTest, AnIdHasOneSpelling) {
  EXPECT_EQ(parse_job_id("00c0ffee"), JobId{0xc0ffee});
  EXPECT_EQ(format_job_id(0xc0ffee), "00c0ffee");
  for (const char* text : {"", "c0ffee", "00C0FFEE", "00000000", "00c0ffee0", "-0c0ffee", "../.."})
    EXPECT_FALSE(parse_job_id(text)) << text;
}

TEST(JobsTest, ACommandIsShownOnOneHarmlessLine) {
  EXPECT_EQ(describe_command({"sh", "-c", "a b\n\x1b", ""}), "sh -c 'a b\\x0a\\x1b' ''");
}

}  // namespace
}  // namespace hermitfs
