#include "exec/commands.h"

#include <gtest/gtest.h>

#include "scripted_agent.h"

namespace hermitfs {
namespace {

class LyingCommandTest : public testing::Test {
 protected:
  using Answer = std::function<void(ScriptedAgent&, const msg::StartCommand&)>;

  ~LyingCommandTest() override { link_->close(); }

  std::shared_ptr<RemoteCommand> start(const Answer& answer) {
    if (link_) link_->close();
    const auto script = [answer](ScriptedAgent& agent, const Frame& request) {
      agent.reply(request.id, Done{});
      if (request.method == msg::StartCommand::kMethod)
        answer(agent, *decode<msg::StartCommand>(request.payload));
    };
    link_.emplace(LinkOptions{.dial = ScriptedAgent::dialer(script)});
    commands_.emplace(*link_);
    EXPECT_TRUE(link_->open());
    return *commands_->start({.argv = {"true"}}, link_->connection());
  }

  // Nobody reads the output until the agent has been refused. Returns how many events were kept.
  size_t expect_refused(const Answer& answer, const std::string& why) {
    const std::shared_ptr<RemoteCommand> command = start(answer);
    for (int i = 0; i < 2000 && link_->status().problem.empty(); ++i)
      std::this_thread::sleep_for(10ms);
    EXPECT_NE(link_->status().problem.find(why), std::string::npos) << link_->status().problem;
    size_t kept = 0;
    Result<RemoteCommand::Event> event = command->next();
    for (; event; event = command->next()) ++kept;
    EXPECT_EQ(event.code(), ECONNRESET);
    EXPECT_EQ(commands_->running(), 0U);
    return kept;
  }

  std::optional<Link> link_;
  std::optional<Commands> commands_;
};

TEST_F(LyingCommandTest, AFloodOfOutputStopsAtTheCredit) {
  for (const size_t size : {size_t{0}, size_t{1}, kPieceSize}) {
    const size_t kept = expect_refused(
        [size](ScriptedAgent& agent, const msg::StartCommand& request) {
          while (agent.emit(msg::CommandOutput{request.id, {}, std::string(size, 'x')})) continue;
        },
        "past its credit");
    EXPECT_EQ(kept, link_->window() / (size + kOutputPieceCost));
  }
}

TEST_F(LyingCommandTest, WhatCannotBeTrueIsRefused) {
  expect_refused([](auto& agent, auto& request) { agent.emit(msg::CommandEnded{request.id + 1}); },
                 "not running");
  expect_refused(
      [](auto& agent, auto& request) {
        agent.emit(msg::InputTaken{request.id, 1});
      },
      "never sent");
  expect_refused(
      [](auto& agent, auto& request) {
        agent.emit(msg::CommandOutput{request.id, static_cast<OutputStream>(7), "x"});
      },
      "unknown stream");
}

TEST_F(LyingCommandTest, AProblemIsShortAndCannotSteerATerminal) {
  const auto command = start([](auto& agent, auto& request) {
    agent.emit(msg::CommandEnded{request.id, 127, "\x1b[2J" + std::string(1 << 20, 'x')});
  });
  const std::string problem = std::get<msg::CommandEnded>(*command->next()).problem;
  EXPECT_TRUE(problem.starts_with("\\x1b[2J"));
  EXPECT_LT(problem.size(), 2000U);
}

TEST_F(LyingCommandTest, ACommandPastTheLimitIsNotSent) {
  start([](auto&, auto&) {});
  const CommandSpec spec{.argv = {std::string(kMaxMessageSize, 'x')}};
  EXPECT_EQ(commands_->start(spec, link_->connection()).code(), E2BIG);
}

}  // namespace
}  // namespace hermitfs
