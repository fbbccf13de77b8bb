#pragma once

#include <map>
#include <memory>

#include "agent/agent.h"
#include "agent/dead_man_switch.h"

namespace hermitfs {

class AdoptedCommand;
class RunningCommand;

// Runs the host's commands. Those that still run when the agent ends are killed.
class CommandService : public Service {
 public:
  explicit CommandService(Agent& agent);

 private:
  // Hands a request to the command that it names, if that is still in one of `tables`.
  template <class Request, class Action, class... Tables>
  void route(Action action, Tables&... tables);

  Agent& agent_;
  Watchdog watchdog_;
  std::map<uint64_t, std::shared_ptr<RunningCommand>> commands_;
  std::map<uint64_t, std::shared_ptr<AdoptedCommand>> adopted_;
};

}  // namespace hermitfs
