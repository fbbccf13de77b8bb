#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "agent/process_group.h"
#include "agent/supervised_command.h"
#include "wire/event_loop.h"

namespace hermitfs {

// A command that the provider runs on a terminal of its own making. The supervisor only signals it,
// and ends it when it would end a child of its own.
class AdoptedCommand final : public SupervisedCommand {
 public:
  // `on_end` runs once it has a status, which is always 0.
  static Result<std::unique_ptr<AdoptedCommand>> adopt(EventLoop& loop, pid_t pid,
                                                       std::function<void()> on_end);

  std::optional<int> status() const override;
  void signal(int number) override;
  void terminate(Clock::duration time_to_clean_up) override;
  void note_exit() override;

 private:
  AdoptedCommand(EventLoop& loop, std::function<void()> on_end)
      : loop_(loop), on_end_(std::move(on_end)) {}

  EventLoop& loop_;
  const std::function<void()> on_end_;
  std::vector<ForeignGroup> groups_;  // empty after the end
  bool terminating_ = false;
};

}  // namespace hermitfs
