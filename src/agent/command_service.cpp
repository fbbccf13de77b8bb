#include "agent/command_service.h"

#include <csignal>

#include "agent/running_command.h"

namespace hermitfs {

template <class Request, class Action>
void CommandService::route(Action action) {
  agent_.server().handle<Request>([this, action](Request request) -> Status {
    if (const auto found = commands_.find(request.id); found != commands_.end())
      action(*found->second, request);
    return {};
  });
}

CommandService::CommandService(Agent& agent) : agent_(agent) {
  // If whatever started the agent ignored this signal, exit statuses would be lost.
  std::signal(SIGCHLD, SIG_DFL);

  agent.server().handle<msg::StartCommand>([this](msg::StartCommand request) -> Status {
    const uint64_t id = request.id;
    const auto command = std::make_shared<RunningCommand>(agent_, std::move(request),
                                                          [this, id] { commands_.erase(id); });
    if (!commands_.emplace(id, command).second) return Error{EEXIST, "the command's id is in use"};
    agent_.finish_requests([command] { command->start(); });
    return {};
  });
  route<msg::CommandInput>([](auto& command, auto& in) { command.add_input(std::move(in.data)); });
  route<msg::GrantOutput>([](auto& command, auto& in) { command.grant_output(in.credit); });
  route<msg::CloseOutput>([](auto& command, auto& in) { command.close_output(in.stream); });
  route<msg::SignalCommand>([](auto& command, auto& in) { command.signal(in.number); });
  route<msg::ResizeTerminal>([](auto& command, auto& in) { command.resize(in.size); });
  route<msg::AbandonCommand>([](auto& command, auto&) { command.abandon(); });
}

}  // namespace hermitfs
