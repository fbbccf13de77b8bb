#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "agent/agent.h"
#include "agent/command_process.h"

namespace hermitfs {

// One command in the sandbox, from the host's request until the host has heard of its end. All of
// it runs on the loop's thread.
class RunningCommand : public std::enable_shared_from_this<RunningCommand> {
 public:
  // `on_finished` runs once the host has been told of the command's end.
  RunningCommand(Agent& agent, Watchdog& watchdog, msg::StartCommand request,
                 std::function<void()> on_finished);

  // Input, signals and the rest may come before this.
  void start();

  void add_input(std::string data);
  void grant_output(uint64_t credit);
  void close_output(OutputStream stream);
  void signal(int number);
  void resize(TerminalSize size);
  void abandon();

 private:
  Status spawn();
  void schedule(Clock::duration delay, void (RunningCommand::*method)());

  void write_input();
  void close_input();
  void type_eof();

  void watch_outputs();
  void read_output(OutputStream stream);
  void end_output(OutputStream stream);
  void drain_outputs();

  void on_exit();
  void kill();
  void finish_if_done();
  void finish(int status, std::string problem = {});

  UniqueFd& output(OutputStream stream) { return streams_.outputs[static_cast<size_t>(stream)]; }

  Agent& agent_;
  Watchdog& watchdog_;
  const uint64_t id_;
  CommandSpec spec_;
  std::function<void()> on_finished_;
  std::unique_ptr<CommandProcess> process_;  // null before the start and after the finish
  CommandProcess::Streams streams_;

  std::deque<std::string> input_;  // the host's credit bounds it
  size_t input_offset_ = 0;        // into the first piece
  bool input_ended_ = false;
  bool eof_typed_in_raw_mode_ = false;

  uint64_t output_credit_;
  // Set kOutputGrace after the exit: how many bytes may still be read from each stream.
  std::optional<std::array<size_t, 2>> drain_budget_;

  int early_signal_ = 0;
  bool exited_ = false;
  bool abandoned_ = false;
};

}  // namespace hermitfs
