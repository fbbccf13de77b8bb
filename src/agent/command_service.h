#pragma once

#include <map>
#include <memory>

#include "agent/agent.h"

namespace hermitfs {

class RunningCommand;

// Runs the host's commands. Those that still run when the agent ends are killed.
class CommandService : public Service {
 public:
  explicit CommandService(Agent& agent);

 private:
  // Hands a request to the command that it names, if that is still there.
  template <class Request, class Action>
  void route(Action action);

  Agent& agent_;
  std::map<uint64_t, std::shared_ptr<RunningCommand>> commands_;
};

}  // namespace hermitfs
