#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <string_view>

#include "agent/command_process.h"
#include "agent/supervised_command.h"
#include "wire/event_loop.h"

namespace hermitfs {

// A supervisor's child, with its pipes or its terminal. It must last as long as the loop runs.
class RunningCommand final : public SupervisedCommand {
 public:
  // Neither may call the command.
  struct Callbacks {
    std::function<void(OutputStream, std::string_view)> on_output;
    std::function<void()> on_change;  // of status() or has_writers_left()
  };

  // ENOENT if there is no such program, and ENOEXEC if it cannot run.
  static Result<std::unique_ptr<RunningCommand>> start(
      EventLoop& loop, const CommandSpec& spec, const CommandProcess::WorkingContext& context,
      Callbacks callbacks);

  std::optional<int> status() const override { return status_; }
  void signal(int number) override;
  void terminate(Clock::duration time_to_clean_up) override;
  void add_input(std::string data, std::function<void()> on_taken) override;
  void hold_output(bool held) override;
  void close_output(OutputStream stream) override;
  void resize(TerminalSize size) override;
  void check_for_exit() override;
  bool has_writers_left() const override { return discarded_streams_ > 0; }

 private:
  struct Input {
    std::string data;
    std::function<void()> on_taken;
  };

  RunningCommand(EventLoop& loop, bool terminal, Callbacks callbacks)
      : loop_(loop), terminal_(terminal), callbacks_(std::move(callbacks)) {}

  void write_input();
  void close_input();
  void type_eof();

  void watch_outputs();
  void read_output(OutputStream stream);
  void end_output(OutputStream stream);
  void drain_outputs();
  void discard_output(UniqueFd stream);

  void finish_if_done();

  UniqueFd& output(OutputStream stream) { return streams_.outputs[static_cast<size_t>(stream)]; }

  EventLoop& loop_;
  const bool terminal_;
  const Callbacks callbacks_;
  std::unique_ptr<CommandProcess> process_;  // null after the finish
  CommandProcess::Streams streams_;

  std::deque<Input> input_;  // the host's credit bounds it
  size_t input_offset_ = 0;  // into the first piece
  bool input_ended_ = false;
  bool eof_typed_in_raw_mode_ = false;

  bool output_held_ = false;
  // Set kOutputGrace after the exit: how many bytes may still be read from each stream.
  std::optional<std::array<size_t, 2>> drain_budget_;
  int discarded_streams_ = 0;

  bool exited_ = false;
  std::optional<Clock::time_point> kill_at_;  // from terminate() on
  std::optional<int> status_;
};

}  // namespace hermitfs
